"""Run jobs at the same moment, each in a forked process of its own."""

import multiprocessing
import multiprocessing.connection
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")
Start = Callable[[], object]
PATIENCE = 300


def together(jobs: Sequence[Callable[[Start], T]]) -> list[T]:
    """Each job's result. A job prepares, calls `start()` to wait for the others, and then works."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(len(jobs), timeout=PATIENCE)

    def run(job: Callable[[Start], T], pipe: Connection) -> None:
        pipe.send(job(barrier.wait))

    processes = {}
    try:
        for job in jobs:
            receiver, sender = context.Pipe(duplex=False)
            processes[receiver] = context.Process(target=run, args=(job, sender))
            processes[receiver].start()
            sender.close()
        results = {}
        while waiting := [pipe for pipe in processes if pipe not in results]:
            if not (ready := multiprocessing.connection.wait(waiting, PATIENCE)):
                raise TimeoutError(f"{len(waiting)} of {len(jobs)} jobs hang")
            results |= {pipe: pipe.recv() for pipe in ready}
        for process in processes.values():
            process.join(5)
        return [results[pipe] for pipe in processes]
    except EOFError:
        raise RuntimeError("a job failed; its traceback is above") from None
    finally:
        for process in processes.values():
            process.kill()
            process.join()
