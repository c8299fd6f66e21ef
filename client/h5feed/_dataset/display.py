"""Shows a dataset to people: its fields as a notebook's table, and some samples as a figure."""

import html
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from h5feed_protocol.text import abridged, counted, listing, printable

if TYPE_CHECKING:
    from h5feed._dataset.fields import Field

MOST_SAMPLES = 16
_MOST_ROWS, _MOST_PANELS, _MOST_CURVES, _MOST_WRITTEN = 60, 8, 8, 8
_MOST_POINTS = 4096
_LONGEST_TEXT = 60
_CHANNELS = 3, 4


def fields_as_html(name: str, samples: int, fields: Mapping[str, "Field"]) -> str:
    """All text in it is escaped, since names and categories come from files."""
    shown = abridged(list(fields), _MOST_ROWS)
    rows = [_html_row("th", "Field", "Shape", "Type", "Columns or categories")]
    for field_name in shown:
        field = fields[field_name]
        shape = ", ".join("varies" if extent is None else str(extent) for extent in field.shape)
        dtype = "text" if field.dtype.hasobject else field.dtype
        names = field.columns or field.categories
        rows.append(
            _html_row("td", field_name, f"({shape})", dtype, listing(names, 6) if names else "")
        )
    if len(shown) < len(fields):
        rows.append(_html_row("td", f"and {len(fields) - len(shown)} more", "", "", ""))
    caption = f"{html.escape(printable(name))}: {counted(samples, 'sample')}"
    # The classes keep a notebook from reading dollar signs as mathematics.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{caption}</caption>'
        f"{''.join(rows)}</table>"
    )


def _html_row(tag: str, *cells: object) -> str:
    escaped = (html.escape(printable(cell)) for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in escaped)}</tr>"


def show(samples: Sequence[tuple[int, dict[str, Any]]], fields: Mapping[str, "Field"]) -> None:
    """Draws a row for each numbered sample, or prints one where matplotlib is missing."""
    try:
        from matplotlib import pyplot
    except ImportError:
        for number, sample in samples:
            values = (f"{printable(n)} = {_in_words(sample[n], fields[n])}" for n in fields)
            print(f"{number}: {', '.join(values)}")
        print("To see images and curves, run: pip install matplotlib")
        return
    names = list(fields)[:_MOST_PANELS]
    figure, grid = pyplot.subplots(
        len(samples),
        len(names),
        figsize=(2.4 * len(names), 2 * len(samples)),
        squeeze=False,
        layout="constrained",
    )
    if len(names) < len(fields):
        figure.suptitle(f"{len(names)} of {len(fields)} fields; choose others with fields=")
    for row, (number, sample) in zip(grid, samples, strict=True):
        for axes, name in zip(row, names, strict=True):
            axes.set_title(f"{_brief(name)} [{number}]", fontsize="medium", parse_math=False)
            _draw(axes, sample[name], fields[name])
    pyplot.show()


def _draw(axes: Any, value: Any, field: "Field") -> None:
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    if not numeric or value.size <= _MOST_WRITTEN or field.categories:
        text = _in_words(value, field)
        axes.text(0.5, 0.5, text, ha="center", va="center", wrap=True, parse_math=False)
        axes.set_axis_off()
        return
    array = np.squeeze(value)
    # Of a volume or a clip, the middle plane is drawn.
    while array.ndim > 3 or (array.ndim == 3 and not {*array.shape[::2]} & {*_CHANNELS}):
        array = array[len(array) // 2]
    array = np.abs(array) if array.dtype.kind == "c" else array
    if array.ndim == 1 or (array.ndim == 2 and min(array.shape) <= _MOST_CURVES):
        curves = array if len(array) == max(array.shape) else array.T
        step = -(-len(curves) // _MOST_POINTS)
        axes.plot(np.arange(0, len(curves), step), curves[::step].astype(float), linewidth=1)
        return
    if array.ndim == 2:
        square = max(array.shape) <= 4 * min(array.shape)
        axes.imshow(array.astype(float), cmap="gray", aspect="equal" if square else "auto")
    else:
        axes.imshow(_as_colors(array if array.shape[2] in _CHANNELS else array.transpose(1, 2, 0)))
    axes.set_axis_off()


def _as_colors(image: Any) -> Any:
    """The first three channels, scaled to what matplotlib takes."""
    if image.dtype == np.uint8:
        return image[..., :3]
    colors = np.nan_to_num(image[..., :3].astype(float), posinf=0, neginf=0)
    return (colors - colors.min()) / (np.ptp(colors) or 1)


def _in_words(value: Any, field: "Field") -> str:
    if isinstance(value, str | list):
        return _brief(value)
    if value.size > _MOST_WRITTEN and not field.categories:
        return f"{value.dtype} {value.shape}"
    if categories := field.categories:
        codes = np.ravel(value)[:_LONGEST_TEXT].tolist()
        labels = [categories[int(n)] if 0 <= n < len(categories) else None for n in codes]
        return _brief(", ".join(map(str, labels)))
    return _brief(
        np.array2string(np.ravel(value) if value.ndim else np.asarray(value), precision=4)
    )


def _brief(value: object) -> str:
    text = printable(str(value)[: _LONGEST_TEXT + 1])
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"
