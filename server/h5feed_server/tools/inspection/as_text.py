"""A report for people. It is plain text with no markup, and every name in it is made printable."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from itertools import islice

from h5feed_protocol.text import abridged, counted, listing, printable, size
from h5feed_server.plan.shuffle import memory_for
from h5feed_server.tools.inspection.figures import (
    DatasetFigures,
    FieldDescription,
    FieldFigures,
    times,
)
from h5feed_server.tools.inspection.report import (
    DatasetReport,
    FileReport,
    InspectionReport,
    percent,
)
from h5feed_server.tools.inspection.series import series_in
from h5feed_server.tools.inspection.tree import ArrayNode, GroupNode, TreeNode, type_name

_WIDTH, _MOST_ROWS, _MOST_LINES, _WIDEST_COLUMN = 100, 16, 120, 56
_BATCH = 64
_HOW_TO_USE = """\
# Save this as feed.toml, and run: h5feed serve feed.toml
# Or, with no daemon, pass a dataset's keys to h5feed.open as arguments."""
_PLAINER_READ_PATHS = {"held in the catalog": "read once at the start"}

Row = Sequence[str]


def as_text(report: InspectionReport) -> str:
    """The whole report. The config comes last, so that it can be copied in one piece."""
    parts = [*map(_file, report.files), *map(_dataset, report.datasets)]
    parts += [_wrapped(f"{remark[0].upper()}{remark[1:]}.", "", "") for remark in report.remarks]
    text = "\n\n".join("\n".join(map(printable, lines)) for lines in parts)
    if report.config:
        text += f"\n\n{_HOW_TO_USE}\n{report.config}"
    return text.rstrip("\n")


def _file(file: FileReport) -> list[str]:
    path, *alike = file.files
    others = alike[0] if len(alike) == 1 else counted(len(alike), "more file")
    further = f", and {others}" if alike else ""
    rows = [*_details(file.tree, "  "), *islice(_members(file.tree, "  "), _MOST_LINES + 1)]
    if len(rows) > _MOST_LINES:
        rows[_MOST_LINES:] = [["  ... and more lines; see --json"]]
    return [f"{path} ({size(file.size)}){further}", *_aligned(rows)]


def _members(group: GroupNode, indent: str) -> Iterator[Row]:
    """The rows for a group's members. Of a series, only the first member is shown."""
    firsts = {series.members[0]: series for series in series_in(group) if len(series.members) > 2}
    repeats = {member for series in firsts.values() for member in series.members[1:]}
    shown = abridged([member for member in group.members if member not in repeats], _MOST_ROWS)
    left = group.count
    for member in shown:
        yield _row(member, indent)
        yield from _details(member, f"{indent}  ")
        if isinstance(member, GroupNode):
            yield from _members(member, f"{indent}  ")
        left -= 1
        if member in firsts and (len(firsts) == 1 or not group.sampled):
            alike = firsts[member].members
            unseen = group.count - len(group.members)
            left -= (more := len(alike) - 1 + unseen)
            shapes = {node.shape for node in alike if isinstance(node, ArrayNode)}
            varied = ", of differing shapes" if len(shapes) > 1 else ""
            seen = f" ({len(alike)} were looked at)" if unseen else ""
            yield [f"{indent}... and {more:,} more like it{varied}{seen}"]
    looked_at = {member.name for member in group.members}
    if left == 1 and (names := [name for name in group.names if name not in looked_at]):
        yield [f"{indent}{names[0]}  was not looked at"]
    elif left:
        yield [f"{indent}... and {left:,} more"]


def _row(node: TreeNode, indent: str) -> Row:
    name = f"{indent}{node.name}{'/' if isinstance(node, GroupNode) else ''}"
    name += f" -> {node.link}" if node.link else ""
    if not isinstance(node, ArrayNode):
        return [name if isinstance(node, GroupNode) else f"{name}  {node.problem}"]
    storage = f"chunks {node.chunks}" if node.chunks else node.storage
    return [name, str(node.shape), type_name(node.dtype), ", ".join([storage, *node.filters])]


def _details(node: TreeNode, indent: str) -> Iterator[Row]:
    if node.problem and isinstance(node, ArrayNode | GroupNode):
        yield [f"{indent}! {node.problem}"]
    if isinstance(node, ArrayNode) and node.unwritten and not (node.no_data or node.meaning.parts):
        yield [
            f"{indent}! {percent(node.unwritten)} was never written, and reads as the fill value"
        ]
    if node.columns:
        yield [f"{indent}columns {listing(node.columns, 4)}"]
    if node.applied:
        yield [f"{indent}as {node.meaning.format}: {', '.join(node.applied)}"]
    if node.labels:
        yield [f"{indent}attributes {listing(node.labels, 4)}"]


def _dataset(dataset: DatasetReport) -> list[str]:
    figures = dataset.figures
    about = "about " if figures.estimated else ""
    roughly = "about " if figures.memory.variable and not figures.estimated else ""
    items = f" in {counted(figures.items, 'item')}" if figures.items > figures.files else ""
    count = f"{counted(figures.samples, 'sample')}{items} in {counted(figures.files, 'file')}"
    fields: list[Row] = [
        [*_output(field), _read_paths(field), times(field.decoded_per_byte)]
        for field in abridged(figures.fields, _MOST_ROWS)
    ]
    if left := len(figures.fields) - len(fields):
        fields.append([f"  ... and {left} more"])
    facts = [("Cost", _cost(figures)), ("Plan", _plan(figures)), ("Memory", _memory(figures))]
    if dataset.transformed:
        shown = abridged(dataset.transformed, _MOST_ROWS)
        results = [" ".join(_output(result)).strip() for result in shown]
        if left := len(dataset.transformed) - len(shown):
            results.append(f"and {left} more")
        facts.insert(0, ("Result", f"{dataset.function} gives {', '.join(results)}."))
    facts += [("Advice", advice) for advice in dataset.advice]
    return [
        f"Dataset {dataset.name}{f': {dataset.layout}' if dataset.layout else ''}",
        f"  {about}{count}, {roughly}{size(figures.epoch_bytes)} an epoch",
        *_aligned([["  Field", "Shape", "Type", "Read path", "Decoded per byte wanted"], *fields]),
        *(line for label, fact in facts for line in _wrapped(fact, f"  {label:8}", " " * 10)),
    ]


def _read_paths(field: FieldFigures) -> str:
    return "; ".join(_PLAINER_READ_PATHS.get(path, path) for path in field.read_paths)


def _output(output: FieldDescription) -> list[str]:
    shape = str(output.shape).replace("None", "any")
    return [f"  {output.name}", shape, output.dtype]


def _cost(figures: DatasetFigures) -> str:
    if figures.images and not figures.decoded_bytes:
        return "Each image is decoded when it is first wanted, and kept where the cache has room."
    if not figures.decoded_bytes:
        how = "in large blocks" if figures.memory.cache else "in place"
        return f"Samples are read {how}, with nothing to decode."
    alone, planned = times(figures.decoded_per_byte), times(figures.plan.decoded_per_byte)
    if alone == planned:
        return f"A shuffled read decodes {alone} the bytes that it wants."
    return f"Reading one sample alone decodes {alone} its bytes. With the plan below, {planned}."


def _plan(figures: DatasetFigures) -> str:
    plan = figures.plan
    if plan.kind == "full":
        return "A full shuffle."
    if plan.kind == "cached":
        done = "decoded" if figures.decoded_bytes else "read"
        tier = "cache_dir" if figures.memory.window_on_disk else "memory"
        data = "the arrays of fixed size" if figures.memory.variable else "the data"
        return f"A full shuffle, with {data} {done} once and kept in {tier}."
    return (
        f"Shuffle windows, each mixing up to {plan.groups_per_window:,} of {plan.groups:,} groups "
        f"of consecutive samples: about {counted(plan.samples_per_window, 'sample')}."
    )


def _memory(figures: DatasetFigures) -> str:
    memory = figures.memory
    window = f"Shuffling takes {size(memory.window)}. " if memory.window else ""
    if memory.window_on_disk:
        window += f"A shuffle window takes {size(memory.window_on_disk)} of cache_dir. "
    ragged = any(None in field.shape for field in figures.fields)
    bound = "about " if memory.variable else "up to " if ragged else ""
    spare = memory.cache > memory.window
    enough = memory_for(memory.cache, memory.whole_sample)
    work = "decodes" if figures.decoded_bytes else "reads the files"
    cache = f" With memory = {enough}, only the first epoch {work}." if spare else ""
    if memory.disk:
        cache = f" With {size(memory.disk)} in cache_dir, only the first epoch {work}."
    batch = f"A batch of {_BATCH} takes {bound}{size(_BATCH * memory.whole_sample)}"
    if figures.images:
        return f"{window}{batch} as stored. {_pixels(figures)}"
    return f"{window}{batch}.{cache}"


def _pixels(figures: DatasetFigures) -> str:
    shapes = [field.shape for field in figures.fields if field.name in figures.images]
    if any(None in shape for shape in shapes):
        return "Its images take a byte for each pixel and channel."
    values = sum(math.prod(extent or 0 for extent in shape) for shape in shapes)
    return f"Its images take {size(_BATCH * values)}, at a byte for each pixel and channel."


def _aligned(rows: Sequence[Row]) -> list[str]:
    """Pads the cells into columns. A row of a single cell does not count towards the widths."""
    cells = [list(map(printable, row)) for row in rows]
    columns = zip(*(row for row in cells if len(row) > 1), strict=True)
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in columns] or [0]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _wrapped(text: str, first: str, further: str) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, first, further)
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.wrap(printable(text))
