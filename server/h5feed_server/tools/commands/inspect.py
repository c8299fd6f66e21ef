"""`h5feed inspect`: its options and its exit status."""

from typing import Annotated

import typer

from h5feed_protocol.errors import ConfigError


def inspect(
    paths: Annotated[list[str], typer.Argument(metavar="FILE.h5... | URL... | CONFIG.toml")],
    json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Explain files or a config: the layout, the cost of a shuffled read, and the plan.

    For HDF5 files it proposes a config. A config it checks as the daemon would.
    """
    from h5feed_server.tools.inspection.as_json import as_json
    from h5feed_server.tools.inspection.as_text import as_text
    from h5feed_server.tools.inspection.report import report_on

    report = report_on(paths)
    if text := as_json(report) if json else as_text(report):
        print(text, flush=True)
    if report.errors:
        raise ConfigError("\n".join(report.errors))
