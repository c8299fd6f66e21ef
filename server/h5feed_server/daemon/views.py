"""The views that clients have asked for. A view is a version without a name.

Clients that ask for the same view share it, and it stays for as long as it has one. It keeps the
version that it was taken from, which its clients ask for again when they make a new connection.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec

from h5feed_protocol import codec, limits
from h5feed_protocol.errors import ConfigError, Error, ProtocolError
from h5feed_protocol.messages import View
from h5feed_protocol.text import quoted, size, suggestion
from h5feed_server.config.view import CODE_KEYS
from h5feed_server.daemon.engine import Engine
from h5feed_server.daemon.loading import DatasetLoader
from h5feed_server.daemon.registry import Listener, Outcome
from h5feed_server.daemon.versions import DatasetVersion

_SHARE_OF_MEMORY, _LEAST_COPIES = 1 / 4, 8
"""The catalogs of a dataset's views may take this share, or so many times its own catalog."""
_CLOSE_SOME = "close the views that are done, and let jobs that want the same give the same keys"


@dataclass(eq=False, slots=True)
class _ViewsOfDataset:
    """The views of one version, by their packed requests."""

    ready: list[tuple[bytes, DatasetVersion]] = field(default_factory=list)
    """A request has several where the code of its functions has been edited."""
    waiting: dict[bytes, tuple[View, list[Listener]]] = field(default_factory=dict)
    """The first of these is being built. One at a time bounds the memory that building takes."""


class ViewRegistry:
    """The views of all datasets. It lives in the dispatcher's thread."""

    def __init__(self, loader: DatasetLoader, engine: Engine) -> None:
        self._loader, self._engine = loader, engine
        self._datasets: dict[DatasetVersion, _ViewsOfDataset] = {}

    def find(
        self, base: DatasetVersion, request: View, held: Collection[DatasetVersion], then: Listener
    ) -> None:
        """`held` has the versions that sessions have. Other views are about to be freed."""
        then = functools.partial(_checked, request.field, then)
        # Where no stage follows the gather, the dataset itself can serve a field alone.
        config, changed = base.plan.catalog.config, set().union(*request.changes)
        has_stages = config.runs_code or config.decodes or config.normalize
        is_altered = request.lengths or request.unfilled
        if not (is_altered or has_stages or changed & {*CODE_KEYS, "normalize"}):
            request = msgspec.structs.replace(request, field="")
        if not (request.changes or request.field):
            then(base)
            return
        key = _packed(msgspec.structs.replace(request, stamp=""))
        views = self._datasets.setdefault(base, _ViewsOfDataset())
        others = sum(view in held for _, view in views.ready) + len(views.waiting)
        same = [
            view
            for own, view in views.ready
            if own == key and (view.opened.stamp == request.stamp or not request.functions)
        ]
        if same:
            then(same[-1])
        elif key in views.waiting:
            views.waiting[key][1].append(then)
        elif others >= limits.MAX_DATASET_VIEWS:
            then(
                ConfigError(
                    f"{base.opened.name} has {others} different views, which is the limit; "
                    + _CLOSE_SOME
                )
            )
        else:
            views.waiting[key] = request, [then]
            self._drop(views, {view.shared.number for view in held} | self._being_read())
            if len(views.waiting) == 1:
                self._build_next(base, views)

    def drop_unused(self, in_use: Collection[int]) -> list[int]:
        """Takes the numbers of versions in use, and gives those of the ones that views keep."""
        for base, views in list(self._datasets.items()):
            self._drop(views, in_use)
            if not (views.ready or views.waiting):
                del self._datasets[base]
        return [base.shared.number for base in self._datasets]

    def _being_read(self) -> set[int]:
        return {stream.dataset for stream in self._engine.scheduler.streams.values()}

    def _drop(self, views: _ViewsOfDataset, in_use: Collection[int]) -> None:
        for key, view in list(views.ready):
            # A loading thread may be about to choose any view of its key.
            if view.shared.number not in in_use and key not in views.waiting:
                views.ready.remove((key, view))
                self._engine.remove_version(view)

    def _build_next(self, base: DatasetVersion, views: _ViewsOfDataset) -> None:
        key, (request, listeners) = next(iter(views.waiting.items()))
        known = [view for own, view in reversed(views.ready) if own == key]

        def finish(outcome: Outcome) -> None:
            del views.waiting[key]
            if isinstance(outcome, DatasetVersion) and outcome not in known:
                self._engine.add_version(outcome)
                if refusal := self._over_budget(
                    base, [*(view for _, view in views.ready), outcome]
                ):
                    self._engine.remove_version(outcome)
                    outcome = refusal
                else:
                    views.ready.append((key, outcome))
            for listener in listeners:
                listener(outcome)
            if views.waiting:
                self._build_next(base, views)

        self._loader.submit(lambda: self._loader.load_view(base, request, known), finish)

    def _over_budget(self, base: DatasetVersion, views: list[DatasetVersion]) -> Error | None:
        total, memory = sum(view.catalog_size for view in views), self._engine.budget.total
        allowed = max(_SHARE_OF_MEMORY * memory, _LEAST_COPIES * base.catalog_size)
        if total <= allowed:
            return None
        return ConfigError(
            f"the catalogs of the views of {base.opened.name} would take {size(total)}, and a "
            f"memory of {size(memory)} allows {size(allowed)}; raise memory, or {_CLOSE_SOME}"
        )


def check_field(version: DatasetVersion, name: str) -> None:
    """Refuses a name that is not that of a field which the version serves as it is read."""
    catalog, known = version.plan.catalog, [info.name for info in version.opened.fields]
    if catalog.config.runs_code:
        raise ProtocolError("the shapes of a dataset's inputs are listed in a view of one field")
    sparse = {info.name for info in version.opened.fields if info.width is not None}
    if name in sparse or f"{name}_data" in sparse:
        raise ConfigError(
            f"{catalog.name}: {quoted(name)} comes as a batch's CSR arrays, which no one sample "
            "has; name another field, or remove sparse"
        )
    if name not in known:
        raise ConfigError(f"{catalog.name} has no field {quoted(name)}; {suggestion(name, known)}")


def _checked(name: str, then: Listener, outcome: Outcome) -> None:
    try:
        if name and isinstance(outcome, DatasetVersion):
            check_field(outcome, name)
    except Error as error:
        outcome = error
    then(outcome)


def _packed(request: View) -> bytes:
    try:
        packed = codec.pack(request)
    except (TypeError, ValueError, RecursionError):
        raise ProtocolError("a view's keys hold only text, numbers, lists and maps") from None
    if len(request.changes) > limits.MAX_VIEW_DEPTH or len(packed) > limits.MAX_VIEW_BYTES:
        raise ProtocolError(
            f"a view may have {limits.MAX_VIEW_DEPTH} changes, of {limits.MAX_VIEW_BYTES} bytes"
        )
    return packed
