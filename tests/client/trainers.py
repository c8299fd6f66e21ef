"""Trainers in processes of their own: scripts, and forked children."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import h5feed

PRELUDE = """\
import os, sys, time
import numpy as np
import h5feed

def labels(batch):
    width = batch["x"].shape[-1]
    assert (batch["x"] == batch["y"][..., None] * width + np.arange(width)).all()
    return batch["y"].tolist()

"""


class Script(subprocess.Popen):
    """Python in development mode, so that whatever is left open shows as a warning."""

    def __init__(self, code, *arguments, file=None, env=(), prefix=(), **options):
        code = PRELUDE + textwrap.dedent(code)
        if file:
            Path(file).write_text(code)
        inherited = {name: value for name, value in os.environ.items() if name != "H5FEED_LAUNCH"}
        super().__init__(
            [
                *prefix,
                sys.executable,
                "-X",
                "dev",
                "-W",
                "ignore:This process",
                *([file] if file else ["-c", code]),
                *arguments,
            ],
            env=inherited | dict(env),
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            **options,
        )

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)

    def line(self):
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return line.strip()

    def output(self):
        """What is left of it, once the script has ended without a complaint."""
        output, complaints = self.communicate(timeout=100)
        assert (self.returncode, complaints) == (0, ""), complaints
        return output


def run_script(code, *arguments, **options):
    with Script(code, *arguments, **options) as script:
        return script.output()


class Child:
    """Calls a function in a forked child. Leaving the block asserts that it returned."""

    def __init__(self, function):
        self.pid = os.fork()
        if not self.pid:
            try:
                function()
            except BaseException:
                os.write(2, traceback.format_exc().encode())
                os._exit(1)
            os._exit(0)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            os.kill(self.pid, signal.SIGKILL)
        status = os.waitpid(self.pid, 0)[1]
        assert failure or status == 0, "the child failed"


@contextlib.contextmanager
def world(dataset, size, *arguments, **options):
    """The loaders of all ranks. By default they would make many epochs ahead of such small data."""
    options.setdefault("prefetch", 12)  # It still allows bundles.
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                h5feed.Loader(dataset, *arguments, meta=True, rank=rank, world_size=size, **options)
            )
            for rank in range(size)
        ]


def in_step(loaders, steps=None):
    """The batches of one pass, or of its first steps, in the global order."""
    passes = zip(*loaders, strict=True)
    taken = passes if steps is None else (next(passes) for _ in range(steps))
    return [batch for step in taken for batch in step]
