"""The progress of a command that moves many bytes."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_QUIET_FOR = 5


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal. A log gets a line for each tenth, once the job has proved slow.

    The function takes a word such as "packed", the bytes that are done, and those in all.
    """
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        bar = progress.Progress(
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TextColumn("{task.description}"),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        task, logged = bar.add_task("", total=None), ("", 0)

        def update(word: str, done: int, total: int) -> None:
            nonlocal logged
            # The bar starts late, since a scan before it shows a bar of its own.
            if not (bar.disable or bar.live.is_started):
                stack.enter_context(bar)
            bar.update(task, description=word, completed=done, total=total)
            tenths = 10 * done // max(total, 1)
            slow = (bar.tasks[0].elapsed or 0) > _QUIET_FOR
            if bar.disable and slow and tenths and (word, tenths) != logged:
                logged = word, tenths
                print(f"{10 * tenths}% {word}", file=sys.stderr, flush=True)

        yield update
