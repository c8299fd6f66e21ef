import random

import h5py
import numpy as np
import pytest

from h5feed_protocol.errors import ConfigError
from h5feed_server.cache.worker_cache import Lack, Pause
from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.model import DatasetConfig, DatasetDefinition, FieldConfig
from h5feed_server.plan.dataset import plan_dataset
from h5feed_server.schedule.leases import IDLE_AFTER
from h5feed_server.workers.tasks import Done
from tests.schedule.simulation import World

ROW, BLOCK_ROWS, BLOCKS = 4096, 32, 24
BLOCK = ROW * BLOCK_ROWS


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("schedule") / "data.h5"
    values = np.zeros((BLOCKS * BLOCK_ROWS, ROW), "u1")
    with h5py.File(path, "w") as file:
        file["plain"] = values
        file.create_dataset("rows", data=values, chunks=(1, ROW), compression=1)
        file.create_dataset("tall", data=values, chunks=(BLOCK_ROWS, ROW // 2), compression=1)

    def plan(array, window=BLOCKS):
        fields = {"x": FieldConfig(array)}
        config = DatasetConfig((str(path),), fields=fields, shuffle_buffer=window * BLOCK)
        return plan_dataset(build_catalog(DatasetDefinition(array, path.parent, config)), 1 << 30)

    return plan


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("array", ["rows", "tall"])
def test_data_that_fits_is_decoded_once_for_all_trainers_and_epochs(plan, array):
    world, planned = World(2 * BLOCKS * BLOCK), plan(array)
    for seed in range(3):
        world.add(planned, 8, seed, epochs=2)
    world.run()
    assert set(world.decoded.values()) == {1}
    assert not world.uncached


def test_an_epoch_decodes_each_block_once_where_only_a_window_fits(plan):
    world = World(8 * BLOCK)
    world.add(plan("tall", window=6), 4)
    world.run()
    # Prefetch reaches into the next epoch's first window.
    assert BLOCKS <= world.decoded.total() <= BLOCKS + 6
    assert not world.uncached


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(4))
def test_a_window_stays_until_its_last_batch_is_made_and_is_then_left_alone(plan, seed):
    world = World(16 * BLOCK, seed, workers=4)
    world.add(plan("tall", window=6), 16, epochs=3)
    world.run()
    assert world.decoded.total() <= 3 * BLOCKS + 12
    assert not world.uncached


def test_loaders_whose_windows_do_not_fit_together_take_turns(plan):
    world, planned = World(9 * BLOCK), plan("tall", window=6)
    trainers = [world.add(planned, 4, seed) for seed in (1, 2)]
    world.run()
    assert world.decoded.total() <= 2 * (BLOCKS + 6)
    assert not world.uncached
    assert all(len(trainer.notices) == 1 for trainer in trainers)
    assert "set memory" in trainers[0].notices[0]


def test_ranks_of_one_job_share_their_turn(plan):
    world, planned = World(10 * BLOCK), plan("tall", window=6)
    ranks = [world.add(planned, 2, ranks=(rank, 4)) for rank in range(4)]
    for rank in ranks:
        rank.partners = ranks
    world.run()
    assert world.decoded.total() <= 1.5 * BLOCKS
    assert world.now < IDLE_AFTER, "a rank waited for another's lease to expire"
    assert not any(rank.notices for rank in ranks)


def test_two_loaders_that_one_process_zips_do_not_wait_out_each_others_turn(plan):
    world, planned = World(9 * BLOCK), plan("tall", window=6)
    pair = [world.add(planned, 16, seed, process="one") for seed in (1, 2)]
    pair[0].partners = pair[1].partners = pair
    world.run()
    assert world.now < 0.5 * len(pair) * BLOCKS * BLOCK_ROWS / 16


def test_a_frozen_trainer_loses_its_turn_and_later_goes_on(plan):
    world, planned = World(9 * BLOCK), plan("tall", window=6)
    frozen = world.add(planned, 4, seed=1)
    world.run(until=lambda: frozen.left < 150)
    frozen.frozen, other = True, world.add(planned, 4, seed=2)
    world.run()
    assert (other.left, frozen.left) == (0, 149)
    frozen.frozen = False
    world.run()
    assert not frozen.left


def test_a_trainer_that_keeps_every_batch_stalls_nobody_under_a_budget_of_two_batches(plan):
    world = World(2 * 8 * ROW)
    trainers = [world.add(plan("plain"), 8, keeps=keeps) for keeps in (1000, 1, 0)]
    world.run()
    assert [trainer.left for trainer in trainers] == [0, 0, 0]


def test_what_can_never_fit_is_refused_at_the_start_with_the_value_to_set(plan):
    with pytest.raises(ConfigError, match=r"window takes 8\d\d.* memory is 512 KiB; set memory"):
        World(4 * BLOCK).add(plan("tall", window=6), 4)
    with pytest.raises(ConfigError, match=r"batch of 256 takes 1 MiB.*512 KiB; set memory"):
        World(4 * BLOCK).add(plan("plain"), 256)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("seed", range(20))
def test_any_crowd_finishes_within_the_budget_and_leaves_nothing_held(plan, seed):
    choose = random.Random(seed).choice
    world = World(
        choose([9, 12, 30, 300]) * BLOCK,
        seed,
        choose([1, 2, 5]),
        deaths=choose([0, 0.05]),
        step=choose([0.001, 0.0001]),
    )
    datasets = [plan("plain"), plan("rows"), plan("tall", window=choose([1, 3, 6]))]
    trainers = []
    for _ in range(choose([2, 4, 7])):
        options = {"shuffle": choose([True, True, False]), "lends": choose([True, False])}
        size, keeps = choose([3, 7, 16, 50]), choose([0, 1, 3, 1000])
        trainers.append(world.add(choose(datasets), size, choose([0, 1]), keeps=keeps, **options))
        if len(trainers) > 1 and choose([True, False]):
            trainers[-1].partners = [trainers[-2]]
        stop = world.now + choose([0, 0.02, 0.1])
        world.run(until=lambda stop=stop: world.now >= stop)
        if world.trainers and choose([True, False, False, False]):
            trainers.remove(leaver := choose(list(world.trainers.values())))
            leaver.left = 0
            leaver.leave()
    world.run()
    world.drain()
    assert not any(trainer.left for trainer in trainers)
    scheduler = world.scheduler
    assert (scheduler.streams, scheduler.slots.bytes, scheduler.leases.leased) == ({}, 0, {})
    for dataset in list(scheduler.extents.datasets):
        scheduler.extents.remove_dataset(dataset)
    assert (scheduler.extents.room, scheduler.extents.arena.used) == (world.budget, 0)


@pytest.mark.slow
def test_bundles_shrink_to_a_clients_share_as_others_arrive(plan):
    world, planned = World(256 * BLOCK, step=1e-4), plan("plain")
    first = world.add(planned, 4, epochs=80)
    world.run(until=lambda: first.largest > 1)
    alone = first.allowed
    others = [world.add(planned, 4, seed, epochs=4) for seed in range(7)]
    world.run(until=lambda: any(other.left < 400 for other in others))
    assert (alone, first.allowed) == (42, 5)
    world.run(until=lambda: any(other.left < 100 for other in others))
    assert (
        max(slot.size for slot in world.scheduler.slots.slots_of(first.stream)) <= 2 * 5 * 4 * ROW
    )
    world.run()


def test_no_bundles_are_offered_while_a_loader_waits_for_its_turn(plan):
    world, planned = World(12 * BLOCK), plan("tall", window=8)
    first = world.add(planned, 1, seed=1)
    world.scheduler.slots.bundle_for = lambda _: 2  # Whatever the memory.
    world.run(until=lambda: first.left < 750)
    assert first.allowed == 2
    world.add(planned, 1, seed=2)
    world.run(until=lambda: first.left < 550)
    assert first.allowed == 1


@pytest.mark.slow
def test_a_bundle_that_leaves_no_room_for_its_window_is_refused(plan):
    world = World(8 * BLOCK, step=1e-4)
    trainer = world.add(plan("tall", window=6), 4, epochs=4, allowed=24)  # As another said.
    world.run()
    assert trainer.refused
    assert (trainer.left, trainer.notices, world.uncached) == (0, [], 0)


def test_an_idle_trainers_slots_make_way_for_a_shuffle_window(plan):
    world = World(9 * BLOCK)
    idle = world.add(plan("plain"), 8)
    world.run(until=lambda: idle.left < 90)
    idle.frozen = True
    world.drain()
    assert world.scheduler.slots.bytes > 8 * BLOCK
    other = world.add(plan("tall", window=6), 4)
    world.run()
    assert (other.left, other.notices, world.uncached) == (0, [], 0)
    idle.frozen = False
    world.run()
    assert not idle.left


def test_a_part_that_gets_further_goes_on_pausing_whatever_its_first_try_counted(plan):
    world = World(2 * BLOCKS * BLOCK)
    world.add(plan("tall"), 8)
    scheduler = world.scheduler
    part = scheduler.next_work()
    for found in (8000, *range(1, 30)):
        scheduler.done(part, Done(pause=Pause(Lack.TIME, found, 9000)), 0)
        assert scheduler.next_work() is part
        assert scheduler.task_for(part).may_pause


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_server_that_falls_silent_stops_no_local_trainer_and_later_goes_on(plan, seed):
    choose = random.Random(seed).choice
    world = World(choose([7, 9, 12]) * BLOCK, seed, workers=choose([2, 4]))
    datasets = [("plain", 1), ("tall", 3), ("tall", 5)]
    remote = [
        world.add(plan(*choose(datasets)), choose([4, 16, 50]), n, server="a")
        for n in range(choose([1, 2]))
    ]
    stop = choose([0, 0.02, 0.1])
    world.run(until=lambda: world.now >= stop)
    world.fall_silent("a")
    local = world.add(plan("tall", window=4), choose([4, 50]), seed=5)
    world.run(until=lambda: not local.left or world.now > 60)
    assert not local.left
    world.silent.clear()
    world.run()
    world.drain()
    assert not any(trainer.left for trainer in remote)
    assert (world.scheduler.slots.bytes, world.scheduler.leases.leased) == (0, {})


@pytest.mark.slow
def test_blocks_that_failed_for_a_while_are_cached_again(plan, monkeypatch):
    world = World(2 * BLOCKS * BLOCK)
    trainer = world.add(plan("tall"), 8, epochs=20)
    world.unreadable = True
    world.run(until=lambda: world.uncached > 100)
    assert not world.decoded
    world.unreadable = False
    monkeypatch.setattr("h5feed_server.cache.entries._TRIES_AGAIN_AFTER", 0)
    world.run()
    assert (trainer.left, len(world.decoded), set(world.decoded.values())) == (0, BLOCKS, {1})
