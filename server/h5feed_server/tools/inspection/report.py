"""Everything that `h5feed inspect` has to say about bare files or a config.

A config's datasets are loaded with the daemon's own code, so that the verdict is the daemon's.
"""

import contextlib
import glob
import json
import os
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import msgspec

from h5feed_protocol.categories import Described, contradicting_codes
from h5feed_protocol.errors import Error
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.text import abridged, listing, printable
from h5feed_protocol.urls import shown
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.catalog.model import Catalog
from h5feed_server.config.load import is_config, load, server_settings
from h5feed_server.config.model import Config, DatasetDefinition, Server
from h5feed_server.index.model import place
from h5feed_server.plan.outputs import field_infos
from h5feed_server.store.finding import find_files, version_of
from h5feed_server.tools.inspection.advice import advice_on
from h5feed_server.tools.inspection.families import families_of
from h5feed_server.tools.inspection.figures import (
    DatasetFigures,
    FieldDescription,
    PlanningLimits,
    figures_of,
    output_of,
)
from h5feed_server.tools.inspection.proposals import Proposal, propose
from h5feed_server.tools.inspection.survey import survey
from h5feed_server.tools.inspection.tree import (
    ArrayNode,
    GroupNode,
    TreeNode,
    arrays_below,
    type_name,
)

_FEW_FILES, _MOST_WORKERS = 64, 16


class FileReport(NamedTuple):
    """One file's tree, shown on behalf of all the files that are like it."""

    files: Sequence[str]
    """The file that is shown, and then those that it stands for. No name holds a secret."""
    size: int
    tree: GroupNode

    @classmethod
    def of(cls, files: Sequence[str], tree: GroupNode) -> Self:
        return cls(list(map(shown, files)), version_of(files[0]).size, tree)


@dataclass(frozen=True)
class DatasetReport:
    """What `inspect` says about one dataset, proposed or from a config."""

    name: str
    layout: str | None
    figures: DatasetFigures
    transformed: list[FieldDescription] | None
    advice: list[str]
    function: str = "The transform"
    """What gives the `transformed` fields, as the subject of a sentence."""


@dataclass
class InspectionReport:
    """The whole result of `h5feed inspect`, before it is written as text or JSON."""

    files: list[FileReport] = field(default_factory=list)
    datasets: list[DatasetReport] = field(default_factory=list)
    config: str | None = None
    """The proposal for bare files."""
    remarks: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def report_on(paths: Sequence[str | Path]) -> InspectionReport:
    try:
        return _on_config(load(paths)) if any(map(is_config, paths)) else _on_files(paths)
    except Error as error:
        return InspectionReport(errors=[str(error)])


def _on_files(paths: Sequence[str | Path]) -> InspectionReport:
    tables = [path for path in paths if str(path).lower().endswith(".csv")]
    families = families_of([path for path in paths if path not in tables] or paths)
    limits = PlanningLimits.of(server_settings({}, serving=False))
    proposals, remarks = propose(families)
    if tables:
        remarks.append(
            f"{listing(tables, 3)} was not read; a field takes a column of a CSV file with "
            '{ csv = "FILE", key = "NAME", column = "NAME" }'
        )
    report = InspectionReport(config="\n".join(map(_annotated, proposals)) or None, remarks=remarks)
    trees: dict[str, GroupNode] = {}
    for family in families:
        for member in (family, *family.partners.values(), *family.constants):
            report.files.append(FileReport.of(member.files, member.stored[member.files[0]]))
            trees |= member.stored
    report.remarks += unwritten_remarks(trees)
    for proposal in proposals:
        planned = limits.plan(proposal.catalog)
        figures = figures_of(planned, proposal.files, proposal.items, limits)
        advice = advice_on(planned, figures, limits)
        name = proposal.dataset.name
        report.datasets.append(DatasetReport(name, proposal.kind, figures, None, advice))
    return report


def _annotated(proposal: Proposal) -> str:
    comments = [
        f"# {line}\n" for note in proposal.notes for line in textwrap.wrap(printable(note), 98)
    ]
    return f"{proposal.table}\n{''.join(comments)}"


def _on_config(config: Config) -> InspectionReport:
    from h5feed_server.daemon.access import check_access

    report, limits = InspectionReport(), PlanningLimits.of(config.server)
    try:
        check_access(config.server)
    except Error as error:
        report.errors.append(str(error))
    loaded: list[Described] = []
    for name, dataset in config.datasets.items():
        files: list[str] = []
        # Loading the dataset names whatever is wrong with the files, in the daemon's words.
        with contextlib.suppress(Error):
            files = find_files(dataset.config.files, dataset.folder)
            if all(file.files[0] != shown(files[0]) for file in report.files):
                report.files.append(FileReport.of(files, survey(files[0])))
        try:
            catalog, infos = _load_as_daemon(dataset, config.server)
        except Error as error:
            report.errors.append(f"{name}: {str(error).removeprefix(f'{name}: ')}")
            continue
        described = SimpleNamespace(name=name, fields=infos or field_infos(catalog))
        report.errors += filter(None, (contradicting_codes(other, described) for other in loaded))
        loaded.append(described)
        planned = limits.plan(catalog)
        figures = figures_of(planned, len(files), len(catalog.items), limits)
        transformed = None if infos is None else list(map(output_of, infos))
        advice = advice_on(planned, figures, limits)
        function = "The transform" if dataset.transform else "The prepare function"
        report.datasets.append(DatasetReport(name, None, figures, transformed, advice, function))
    report.remarks += unwritten_remarks({file.files[0]: file.tree for file in report.files})
    return report


CheckedDataset = tuple[Catalog, list[FieldInfo] | None]
"""A dataset that has loaded, with the fields that its transform or `prepare` gives, if any."""


def _load_as_daemon(dataset: DatasetDefinition, server: Server) -> CheckedDataset:
    """Loads a dataset, or raises what `h5feed serve` would report.

    Nothing listens. Workers are started only for users' functions and decoders, which must not run
    in this process, and for datasets of many items.
    """
    many = any(map(glob.has_magic, dataset.config.items))
    many |= len(find_files(dataset.config.files, dataset.folder)) > _FEW_FILES
    if not (many or dataset.transform or dataset.config.has_records):
        # Listing the chunks of a large array takes seconds, and changes no figure.
        return describe_dataset(dataset), None
    return _in_workers(dataset, server, min(server.workers, _MOST_WORKERS) if many else 1)


def _in_workers(dataset: DatasetDefinition, server: Server, count: int) -> CheckedDataset:
    from h5feed_server.daemon.dispatcher import Dispatcher
    from h5feed_server.workers.process import spawn_all

    with contextlib.ExitStack() as stack:
        stack.enter_context(_output_to_stderr())
        workers = spawn_all(count)
        dispatcher = Dispatcher(stack, msgspec.structs.replace(server, listen=()), [], workers)
        dispatcher.registry.load({dataset.name: dataset}, lambda *_: None, dispatcher.stop)
        dispatcher.run_job()
    named = dispatcher.registry.named[dataset.name]
    if named.error:
        raise named.error
    assert named.version
    results = named.version.opened.fields if dataset.transform or dataset.prepare else None
    return named.version.plan.catalog, results


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Redirects standard output, so that what a transform prints stays out of the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return f"{100 * share if share == 1 else min(100 * share, 99.9):.3g}%"


def unwritten_remarks(trees: Mapping[str, GroupNode]) -> list[str]:
    """Covers also the files and arrays that the report shows only as "more like it"."""
    found = [
        f"{percent(array.unwritten)} of {place(shown(file), array.path)}"
        for file, tree in trees.items()
        for array in arrays_below(tree)
        if array.unwritten and not (array.no_data or array.meaning.parts)
    ]
    named = abridged(found, 4)
    more = f" and parts of {len(found) - len(named)} more" if len(named) < len(found) else ""
    return [f"never written, and served as the fill value: {', '.join(named)}{more}"] * bool(found)


def as_json(report: InspectionReport) -> str:
    """The keys are documented in docs/inspect.md, and only ever added to."""
    files = [
        {"path": names[0], "bytes": size, "alike": len(names) - 1, "tree": _json_tree(tree)}
        for names, size, tree in report.files
    ]
    datasets = [
        {"name": dataset.name, "layout": dataset.layout}
        | msgspec.to_builtins(dataset.figures)
        | {"transformed": msgspec.to_builtins(dataset.transformed), "advice": dataset.advice}
        for dataset in report.datasets
    ]
    rest = {"config": report.config, "remarks": report.remarks, "errors": report.errors}
    return json.dumps({"files": files, "datasets": datasets, **rest}, indent=2)


def _json_tree(node: TreeNode) -> dict[str, Any]:
    keys = "path", "link", "problem", "attributes", "applied", "columns"
    every = {"kind": "other", **{key: getattr(node, key) for key in keys}}
    if isinstance(node, GroupNode):
        members = list(map(_json_tree, node.members))
        return every | {"kind": "group", "count": node.count, "members": members}
    if isinstance(node, ArrayNode):
        form = {"kind": "array", "shape": node.shape, "dtype": type_name(node.dtype)}
        stored = {"storage": node.storage, "chunks": node.chunks, "filters": node.filters}
        return every | form | stored | {"unwritten": node.unwritten}
    return every
