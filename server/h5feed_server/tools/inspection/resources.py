"""The memory and the disk that a daemon would have, so that `inspect` plans as it would."""

from typing import NamedTuple, Self

from h5feed_protocol.text import printable
from h5feed_server.catalog.model import Catalog
from h5feed_server.config.model import Server
from h5feed_server.plan.dataset import DatasetPlan, plan_dataset
from h5feed_server.plan.tiers import DiskTier
from h5feed_server.schedule.admission import Budget
from h5feed_server.store.cache_folder import CacheFolder


class PlanningLimits(NamedTuple):
    """What a server's settings come to on this host."""

    budget: Budget
    disk: DiskTier | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, server: Server) -> Self:
        budget = Budget.of(server.memory, server.workers)
        if not server.cache_dir:
            return cls(budget)
        cache = CacheFolder(server.cache_dir, server.cache_size)
        try:
            cache.prepare()
            return cls(budget, DiskTier(cache.size, cache.path.stat().st_dev))
        except OSError as error:
            warning = (
                f"the cache_dir {printable(server.cache_dir)} cannot be used: {error.strerror}; "
                "choose a local folder that you may write to"
            )
            return cls(budget, None, (warning,))

    def plan(self, catalog: Catalog) -> DatasetPlan:
        return plan_dataset(catalog, self.budget.shared, self.disk)
