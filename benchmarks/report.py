"""Turn a results file into Markdown tables, the headline chart and the mixing plot."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure as Canvas

from benchmarks import results
from benchmarks.harness import Figure

Entry = Mapping[str, Any]
FASTER, SLOWER = "#1f6fb2", "#9a9a9a"


class Bar(NamedTuple):
    """One bar of the headline chart: the ratio of two figures of one case."""

    label: str
    case: str
    ours: str = "h5feed"
    peer: str = "DataLoader"


BARS = [
    Bar("Images", "images"),
    Bar("A table of small rows", "table"),
    Bar("gzip rows, later epochs", "gzip-rows"),
    Bar("gzip rows, first epoch", "gzip-rows", "h5feed, first epoch"),
    Bar(
        "Automatic gzip chunks",
        "auto-chunks",
        "h5feed, shuffled epoch",
        "h5py, consecutive, 1 GiB cache a field",
    ),
    Bar(
        "Images from a URL, first epoch",
        "url-peers",
        "images: h5feed",
        "images: DataLoader, after a download",
    ),
    Bar(
        "A table from a URL, first epoch",
        "url-peers",
        "table: h5feed",
        "table: DataLoader, after a download",
    ),
    Bar("Images on a slow mount, first epoch", "mount", "images: h5feed", "images: DataLoader"),
    Bar("JPEG, resized and kept", "jpeg-resized", "kept: later epochs"),
    Bar("JPEG with augmentation, kept", "jpeg", "kept: later epochs"),
    Bar("JPEG with augmentation, while being kept", "jpeg", "kept: first epoch"),
    Bar("JPEG with augmentation, no room to keep", "jpeg", "no-room: later epochs"),
    Bar("Sparse gzip rows, as dense batches", "sparse", "gzip: h5feed", "gzip: scDataset"),
    Bar("Sparse gzip rows, as CSR", "sparse", "gzip: h5feed, sparse", "gzip: scDataset"),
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
    multiples = []
    for bar in BARS:
        rates = {figure.name: figure.value for figure in _figures(entries[bar.case])}
        multiples.append(rates[bar.ours] / rates[bar.peer])
    canvas = Canvas(figsize=(8, 4.6), layout="constrained")
    canvas.suptitle("Shuffled samples a second, as a multiple of the peer's (logarithmic)")
    axes = canvas.subplots()
    # On a logarithmic axis a bar has no natural start, so each grows from 1, the peer's rate.
    bars = axes.barh(
        [bar.label for bar in BARS],
        [multiple - 1 for multiple in multiples],
        left=1,
        color=[FASTER if multiple > 1 else SLOWER for multiple in multiples],
    )
    axes.bar_label(bars, [f"{multiple:.2g}x" for multiple in multiples], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(multiples) / 1.8, max(multiples) * 1.6))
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
    if entries.keys() >= {bar.case for bar in BARS}:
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
