"""Everything that `h5feed inspect` has to say about bare files or a config."""

import contextlib
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Self

from h5feed_protocol.categories import Described, contradicting_codes
from h5feed_protocol.errors import Error
from h5feed_protocol.text import listing, printable
from h5feed_protocol.urls import shown
from h5feed_server.config.load import is_config, load, server_settings
from h5feed_server.config.model import Config
from h5feed_server.plan.outputs import field_infos
from h5feed_server.store.finding import find_files, version_of
from h5feed_server.tools.inspection.advice import advice_on
from h5feed_server.tools.inspection.families import families_of
from h5feed_server.tools.inspection.figures import (
    DatasetFigures,
    FieldDescription,
    figures_of,
    output_of,
)
from h5feed_server.tools.inspection.proposals import Proposal, propose
from h5feed_server.tools.inspection.rehearsal import rehearse
from h5feed_server.tools.inspection.resources import PlanningLimits
from h5feed_server.tools.inspection.survey import survey
from h5feed_server.tools.inspection.tree import GroupNode
from h5feed_server.tools.inspection.unwritten import unwritten_remarks


@dataclass(frozen=True)
class FileReport:
    """One file's tree, shown on behalf of all the files that are like it."""

    files: Sequence[str]
    """The file that is shown, and then those that it stands for. No name holds a secret."""
    size: int
    tree: GroupNode

    @classmethod
    def of(cls, files: Sequence[str], tree: GroupNode) -> Self:
        return cls(list(map(shown, files)), version_of(files[0]).size, tree)

    @property
    def path(self) -> str:
        return self.files[0]

    @property
    def alike(self) -> int:
        return len(self.files) - 1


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
            report.files.append(FileReport.of(member.files, member.tree))
            trees |= member.trees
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
        # The rehearsal names whatever is wrong with the files, in the daemon's words.
        with contextlib.suppress(Error):
            files = find_files(dataset.config.files, dataset.folder)
            if all(one.path != shown(files[0]) for one in report.files):
                report.files.append(FileReport.of(files, survey(files[0])))
        try:
            catalog, infos = rehearse(dataset, config.server)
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
    report.remarks += unwritten_remarks({file.path: file.tree for file in report.files})
    return report
