"""Turn a results file into Markdown tables, the headline chart and the mixing plot."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure as Canvas

from benchmarks import results
from benchmarks.harness import HEADLINE, Figure

Entry = Mapping[str, Any]
OURS, LIMIT, PEER = "#1f6fb2", "#cfe0ef", "#9a9a9a"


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
    canvas = Canvas(figsize=(10, 6), layout="constrained")
    canvas.suptitle("Shuffled samples a second, as a multiple of the best DataLoader over h5py")
    for name, axes in zip(HEADLINE, canvas.subplots(2, 2).flat, strict=True):
        figures = _figures(entries[name])
        rates = {figure.name: figure.value for figure in figures if figure.unit == "samples/s"}
        names = sorted(rates, key=rates.__getitem__)
        multiples = [rates[name] / rates["DataLoader"] for name in names]
        colours = [OURS if "h5feed" in n else LIMIT if "bare" in n else PEER for n in names]
        labels = [f"{name} (limit)" if "bare" in name else name for name in names]
        axes.bar_label(axes.barh(labels, multiples, color=colours), fmt="%.1f", padding=3)
        axes.set_title(f"{name}: 1 is {rates['DataLoader']:,.0f} a second", loc="left", size=10)
        axes.set(xticks=[], xlim=(0, max(multiples) * 1.15))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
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
    if entries.keys() >= set(HEADLINE):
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
