"""Turn a results file into Markdown tables, the headline chart and the mixing plot."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure as Canvas

from benchmarks import results
from benchmarks.harness import Figure

Entry = Mapping[str, Any]
COLORS = {"first epoch": "#9a9a9a", "later epochs": "#1f6fb2"}


class Work(NamedTuple):
    """One row of the headline chart: a case, and the names of two of its ratios."""

    label: str
    case: str
    first: str | None
    later: str | None


def _in_ram(label: str, row: str) -> Work:
    return Work(label, "in-ram", f"{row}: first epoch over the best", f"{row}: later over the best")


WORKS = [
    _in_ram("Images", "images"),
    _in_ram("A table of small rows", "table"),
    _in_ram("gzip rows", "gzip-rows"),
    _in_ram("JPEGs with augmentation", "jpeg"),
    _in_ram("Sparse gzip rows", "csr"),
    Work("gzip rows, beyond memory", "gzip-uncached", None, "h5feed over hidefix"),
    Work(
        "Sparse gzip rows, beyond memory",
        "sparse-annbatch",
        "that over annbatch's first epoch",
        "the last over annbatch",
    ),
    Work("Automatic gzip chunks", "auto-chunks", "h5feed over h5py's large cache", None),
    Work("Images from a URL", "url-peers", "images: h5feed over the best DataLoader", None),
]


def _figures(entry: Entry) -> list[Figure]:
    return [Figure(**figure) for figure in entry["figures"]]


def _conditions(entry: Entry) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in entry["versions"].items())
    scale = "" if entry["scale"] == 1 else f" Data at {entry['scale']:g} of its full size."
    return f"Measured on {entry['date']}, on {entry['hardware']}, with {versions}.{scale}"


def markdown(entries: Mapping[str, Entry]) -> Iterator[str]:
    """A table for each case. The conditions are stated again only where they change."""
    stated = ""
    for name, entry in entries.items():
        if _conditions(entry) != stated:
            stated = _conditions(entry)
            yield f"{stated}\n"
        runs = "" if entry["runs"] == 3 else f" (`--runs {entry['runs']}`)"
        yield f"### {name}\n\n{entry['title']}{runs}.\n"
        if name == "mixing":
            yield "![Test accuracy over three epochs, for each width of the shuffle](mixing.png)\n"
        yield "| | Measured | Target | Note |\n| --- | ---: | --- | --- |"
        for figure in _figures(entry):
            verdict = "**missed**" if figure.verdict == "missed" else figure.verdict
            target = f"{figure.target}, {verdict}" if verdict else ""
            yield f"| {figure.name} | {figure.amount} | {target} | {figure.note} |"
        yield ""


def headline_chart(entries: Mapping[str, Entry]) -> Canvas:
    canvas = Canvas(figsize=(8, 4.6), layout="constrained")
    canvas.suptitle("Samples a second, as a multiple of the strongest peer's (logarithmic)")
    axes = canvas.subplots()
    for side, (epochs, color) in enumerate(COLORS.items()):
        multiples = {}
        for row, work in enumerate(WORKS):
            ratios = {figure.name: figure.value for figure in _figures(entries[work.case])}
            if name := (work.first, work.later)[side]:
                multiples[row + 0.4 * side - 0.2] = ratios[name]
        # On a logarithmic axis a bar has no natural start, so each grows from 1, the peer's rate.
        lengths = [multiple - 1 for multiple in multiples.values()]
        bars = axes.barh(list(multiples), lengths, 0.4, left=1, color=color, label=epochs)
        axes.bar_label(bars, [f"{multiple:.2g}x" for multiple in multiples.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(WORKS)), [work.label for work in WORKS])
    axes.set_xscale("log")
    axes.margins(x=0.15)
    axes.legend(frameon=False, loc="lower right")
    axes.invert_yaxis()
    axes.xaxis.set_visible(False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return canvas


def mixing_plot(entry: Entry) -> Canvas:
    canvas = Canvas(figsize=(8, 4), layout="constrained")
    axes = canvas.subplots()
    for figure in _figures(entry):
        axes.plot(*zip(*figure.curve, strict=True), label=f"{figure.name}: {figure.amount}")
    axes.set(title="Learning from data sorted by class", xlabel="epochs", ylabel="test accuracy, %")
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    canvas.legend(loc="outside right center", frameon=False)
    return canvas


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("file", type=Path, help="written by `python -m benchmarks --json FILE`")
    parser.add_argument("--charts", type=Path, metavar="DIR", help="default: beside FILE")
    arguments = parser.parse_args()
    if not (entries := results.load(arguments.file)):
        parser.error(f"no results in {arguments.file}")

    charts = {}
    if entries.keys() >= {work.case for work in WORKS}:
        charts["headline"] = headline_chart(entries)
    if "mixing" in entries:
        charts["mixing"] = mixing_plot(entries["mixing"])
    folder = arguments.charts or arguments.file.parent
    folder.mkdir(parents=True, exist_ok=True)
    for name, canvas in charts.items():
        canvas.savefig(folder / f"{name}.png", dpi=130)
    print("\n".join(markdown(entries)))


if __name__ == "__main__":
    main()
