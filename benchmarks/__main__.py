"""Race h5feed beside its peers, and print medians, ratios and targets.

The exit status tells whether every case ran. A missed target is printed and is no error, since
timings swing on a busy machine. CASE:ROW,ROW runs some of a case's rows, and takes globs.
"""

import argparse
import dataclasses
import importlib
import pkgutil
import sys
import time
import traceback
from pathlib import Path

from benchmarks import cases, results
from benchmarks.harness import CASES, HEADLINE, Bench, Unavailable, title


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"names, or 'all' (default: {' '.join(HEADLINE)})")
    add("--data", type=Path, default=Path("benchmark-data"), metavar="DIR", help="kept for reuse")
    add("--scale", type=float, default=1.0, metavar="F", help="data size; targets are set for 1")
    add("--runs", type=int, default=3, metavar="N", help="runs behind each median")
    add("--json", type=Path, metavar="FILE", help="merge the figures into this file, by case")
    add("--list", action="store_true", help="list the cases")
    arguments = parser.parse_args()
    if unknown := {one.partition(":")[0] for one in arguments.cases} - {"all", *CASES}:
        parser.error(f"no case named {', '.join(sorted(unknown))}; see --list")
    if arguments.scale <= 0 or arguments.runs < 1:
        parser.error("--scale and --runs must be positive")
    return arguments


def run(name: str, bench: Bench, json_file: Path | None) -> None:
    print(f"\n{name}: {title(CASES[name])}", flush=True)
    start = time.perf_counter()
    figures = []
    with bench.held:
        for figure in CASES[name](bench):
            figures.append(figure)
            remarks = "  ".join(filter(None, [figure.target, figure.verdict, figure.note]))
            print(f"  {figure.name:<52}{figure.amount:>22}  {remarks}".rstrip(), flush=True)
    print(f"  ({time.perf_counter() - start:.0f} s)", flush=True)
    if json_file:
        results.record(json_file, name, title(CASES[name]), bench, figures)


def main() -> int:
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")
    arguments = parse_arguments()
    names = list(dict.fromkeys([*HEADLINE, *CASES]))
    if arguments.list:
        for name in names:
            print(f"{name:<21}{title(CASES[name])}")
        return 0

    bench = Bench(arguments.data.resolve(), arguments.scale, arguments.runs)
    print(results.hardware())
    failed = []
    for choice in names if "all" in arguments.cases else arguments.cases or HEADLINE:
        name, _, rows = choice.partition(":")
        try:
            run(name, dataclasses.replace(bench, rows=rows and rows.split(",")), arguments.json)
        except Unavailable as reason:
            print(f"  not run: {reason}")
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"\nfailed: {' '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
