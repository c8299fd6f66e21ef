"""`partitions`: the order's guarantees, what a node reads, states, and what is refused."""

import collections
import hashlib
import itertools
import json
import pickle

import numpy as np
import pytest

from h5feed import Loader, StateError
from h5feed._loader.pace import Pace
from h5feed._loader.router import Router
from h5feed._order.stepper import Batching, Cursor, LastStep, Stepper
from h5feed._ranks import Ranks
from h5feed_protocol.messages import Start
from h5feed_protocol.order import Plan
from tests.client.data import HOSTILE, ROWS, order, records, write_hostile
from tests.client.simulated import selection_of
from tests.client.trainers import in_step, run_script, world
from tests.storage.servers import HttpServer


def steps_of(start, indices, batch_size, last, ranks, cursor, bundle):
    """One rank's batches up to the end of the epoch, as pairs of the samples and the repeats."""
    options = {"indices": indices, "partitions": start.partitions}
    selection = selection_of(start.plan, start.shuffle, run=7, random=True, **options)
    stepper = Stepper(selection.epochs([start.plan], start.seed), Batching(batch_size), ranks, last)
    router, steps = Router(selection, None, False), []
    for drawn in stepper.bundles(cursor, lambda: bundle):
        request = router.request(drawn, ranks.rank)
        [(_, pending)] = request.reads
        read = pending.read
        if read.cuts and read.count == read.batches * batch_size and not read.repeats:
            _, number, count = read.cuts[-1]
            kept, final = (
                [lease for lease in pending.leases if lease.number >= number],
                read.indices[-count:, None],
            )
            assert all((lease.stops[:-1] <= lease.starts[1:]).all() for lease in kept)
            # A step of several partitions may also draw on the next lease.
            if ranks.world_size % start.partitions == 0:
                assert ((kept[0].starts <= final) & (final < kept[0].stops)).any(axis=1).all()
        draws = np.zeros(read.count, int) if read.draws is None else read.draws
        drawn = np.stack([read.indices, draws], axis=1).reshape(read.batches, -1, 2)
        for batch in (list(map(tuple, one)) for one in drawn.tolist()):
            valid = len(batch) - read.repeats
            steps.append((batch[:valid], batch[valid:]))
        if request.steps[-1].after is None:
            return steps
    return steps


@pytest.mark.quick_cases(17)
@pytest.mark.parametrize("seed", range(150))
def test_the_guarantees_hold_for_any_plan_sizes_and_ranks(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 30, rng.integers(2, 25))
    plan = Plan.of_groups(sizes, int(rng.integers(1, 6))) if seed % 3 else Plan(int(sizes.sum()))
    indices = rng.integers(plan.samples, size=rng.integers(6, 200)) if seed % 4 == 0 else None
    chosen = list(range(plan.samples)) if indices is None else indices.tolist()
    parts = int(rng.choice([one for one in (1, 2, 3, 4, 6, 12) if one <= len(chosen)]))
    start = Start(plan, shuffle=seed % 5 > 0, seed=seed, partitions=parts)
    step_size, drop_last = 12 * int(rng.integers(1, 4)), seed % 7 == 0

    def epoch(world_size, cursor, step_size=step_size):
        size, last = step_size // world_size, LastStep.DROPPED if drop_last else LastStep.PADDED
        return [
            steps_of(start, indices, size, last, Ranks(rank, world_size), cursor, 1 + rank % 3)
            for rank in range(world_size)
        ]

    def by_step(ranks):
        steps = zip(*ranks, strict=True)
        return [[one for valid, _ in step for one in valid] for step in steps]

    alone = by_step(epoch(1, Cursor(1)))
    everything = list(itertools.chain(*alone))
    assert len(set(everything)) == len(everything)
    assert len(everything) == len(chosen) - drop_last * (len(chosen) % step_size)
    assert not collections.Counter(one for one, _ in everything) - collections.Counter(chosen)
    for world_size in (2, 3, 4, 12):
        ranks = epoch(world_size, Cursor(1))
        assert by_step(ranks) == alone
        for step in zip(*ranks, strict=True):
            assert len({len(valid + repeats) for valid, repeats in step}) == 1
    if drop_last:
        return
    if len(alone) > 1:
        resumed = by_step(epoch(2, Cursor(1, step_size), step_size=12))
        assert sorted(itertools.chain(*resumed)) == sorted(everything[step_size:])
    for first, later in zip(epoch(parts, Cursor(0)), epoch(parts, Cursor(5)), strict=True):
        own = {one for valid, _ in first for one in valid}
        assert own == {one for valid, _ in later for one in valid}
        assert {one for _, repeats in later for one, _ in repeats} <= {one for one, _ in own}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["rows", "hostile", "whole", "crops", "noisy"])
def test_a_state_resumes_on_another_number_of_nodes(connect, name, monkeypatch):
    dataset, options = connect(name), {"shuffle": True, "partitions": 4}
    dataset = dataset.subset(range(1, len(dataset)))
    alone = Loader(dataset, 12, seed=3, meta=True, **options)
    expected = [records(alone) for _ in range(2)]
    assert expected[0] != expected[1]
    # Crops and `rng` are those that the sample gets without partitions.
    plain = records(Loader(dataset, 12, seed=3, meta=True))
    assert sorted(expected[0], key=lambda one: one["_index"]) == plain
    monkeypatch.setattr(Pace, "_suits", lambda *_: True)
    with world(dataset, 4, 3, seed=3, **options) as loaders:
        assert records(in_step(loaders, 2)) == expected[0][:24]
        [state] = {json.dumps(loader.state_dict()) for loader in loaders}
    with world(dataset, 3, 4, **options) as loaders:
        for loader in loaders:
            loader.load_state_dict(json.loads(state))
        assert records(in_step(loaders)) == expected[0][24:]
        assert records(in_step(pickle.loads(pickle.dumps(loaders)))) == expected[1]


def test_without_a_shuffle_a_partition_keeps_the_order_of_indices(connect):
    wanted = np.random.default_rng(0).permutation(ROWS).tolist()
    with world(connect("rows"), 2, 5, indices=wanted, partitions=2) as loaders:
        for own in map(order, loaders):
            assert len(own) == ROWS // 2 and own == [one for one in wanted if one in own]


def test_the_order_and_the_state_never_change(connect):
    found = {}
    for name in ("rows", "hostile", "whole"):
        loader = Loader(connect(name), 12, shuffle=True, seed=5, partitions=3)
        samples = np.array(order(loader) + order(loader), "<i8")
        found[name] = hashlib.sha256(samples).hexdigest()[:16]
    assert found == {
        "rows": "7159d76c1f44e231",
        "hostile": "51e8822c2a121245",
        "whole": "59c6c86885bae8bc",
    }
    expected = order(Loader(connect("rows"), 12, shuffle=True, seed=5, partitions=3, fixed_epoch=1))
    loader = Loader(connect("rows"), 12, shuffle=True, partitions=3)
    plans = [{"samples": ROWS, "groups": "", "window": 1}]
    state = {"format": 2, "epoch": 1, "position": 96, "seed": 5, "shuffle": True, "plans": plans}
    loader.load_state_dict(state | {"choice": "/3", "step_size": 0})
    assert order(loader) == expected[96:]


@pytest.mark.parametrize("keys", [{"shuffle_buffer": "48MiB"}, {}, {"shuffle_plan": "full"}])
@pytest.mark.slow
def test_a_node_fetches_only_its_part_and_only_once(serve, tmp_path, keys):
    size = write_hostile(tmp_path / "data.h5", width=1 << 15).stat().st_size
    with HttpServer(tmp_path) as server:
        daemon = serve({"train": {"files": server.url("data.h5"), **keys}})
        server.reset()
        options = {"shuffle": True, "partitions": 4, "rank": 2, "world_size": 4}
        with daemon.connect("train") as dataset, Loader(dataset, 7, **options) as loader:
            first = order(loader)
            assert size / 5 < server.counts().bytes < size / 3
            server.reset()
            second = order(loader)
            assert server.counts().bytes == 0
    assert first != second and set(first) == set(second) and len(set(first)) == HOSTILE // 4


@pytest.mark.slow
def test_memory_need_hold_only_a_partition_of_a_full_shuffle(serve, daemon):
    keys = {"files": daemon.folder / "hostile.h5", "shuffle_plan": "full"}
    with (small := serve({"train": keys}, memory="3MiB", workers=1)).connect("train") as dataset:
        loader = Loader(dataset, 4, shuffle=True, partitions=4, rank=1, world_size=4)
        assert len(set(order(loader))) == HOSTILE // 4
    assert not small.status()["cache"]["disk_misses"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sampler": [[0]], "batch_size": 1}, "leave out partitions"),
        ({"indices": [1, 2, 3]}, "3 samples cannot fill 4 partitions"),
        ({"batch_size": 5, "world_size": 2}, "pass batch_size=6"),
        ({"partitions": 0}, "partitions must be a whole number from 1"),
    ],
)
def test_what_cannot_be_combined_is_refused_at_once(rows, options, message):
    with pytest.raises(ValueError, match=message):
        Loader(rows, **{"batch_size": 4, "partitions": 4} | options)


def test_a_step_that_does_not_divide_is_refused(rows):
    loader = Loader(rows, 3, partitions=2)  # The world size may still become known.
    for use in (len, lambda loader: next(iter(loader))):
        with pytest.raises(ValueError, match="pass batch_size=4"):
            use(loader)


def test_a_state_fits_only_the_same_partitions(rows):
    loaders = [Loader(rows, 4, partitions=parts) for parts in (None, 1, 2, 4)]
    for saver, taker in itertools.permutations(loaders, 2):
        with pytest.raises(StateError, match="partitions"):
            taker.load_state_dict(saver.state_dict())


@pytest.mark.slow
def test_a_job_on_several_hosts_is_told_once_where_it_would_gain(daemon):
    code = """
    import warnings
    def told(name, address=sys.argv[1], **options):
        with warnings.catch_warnings(record=True, action="always") as seen:
            with h5feed.connect(name, address) as dataset:
                loader = h5feed.Loader(dataset, 60, shuffle=True, **options)
                list(loader), list(loader)
        print(sum("pass partitions=2 " in str(one.message) for one in seen))
    told("rows"), told("hostile", sys.argv[2]), told("hostile", rank=1)
    told("hostile", world_size=1), told("hostile", partitions=2), told("hostile"), told("copy")
    """
    env = {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
    assert run_script(code, daemon.ipc, daemon.tcp, env=env).split() == list("0000010")
