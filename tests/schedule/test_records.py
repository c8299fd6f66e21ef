"""The table of records keeps its promises whichever way tasks end and slots come and go."""

import random

import numpy as np
import pytest

from h5feed_server.blocks.record_table import RecordsMade, RecordTable
from h5feed_server.blocks.table import BlockTable
from h5feed_server.names import Names
from h5feed_server.plan.records import RecordKeys

BUDGET, COUNT, CELL = 4 << 20, 300, 64


class World:
    """Stands in for the workers. Each cell of its arena names the record that lies there."""

    def __init__(self, seed, largest):
        self.rng, self.now = random.Random(seed), 0.0
        self.arena = np.full(2 * BUDGET // CELL, -1)
        self.blocks = BlockTable(BUDGET, lambda: self.now, self.discard)
        self.table = RecordTable(BUDGET, self.blocks, lambda: self.now)
        self.sizes = [CELL * self.rng.randint(1, largest // CELL) for _ in range(2 * COUNT)]
        self.running, self.made = [], 0
        edges, names = np.array([0, COUNT]), Names.of([""])
        for dataset in range(2):
            keys = RecordKeys(edges, 0, 1, (), edges, names, names)
            self.table.add_dataset(dataset, keys, [f"key {dataset}"], largest // 2)

    def cells(self, address, size):
        return self.arena[address // CELL : (address + size) // CELL]

    def discard(self, address, size):
        self.cells(address, size)[:] = -1

    def start(self, dataset, records, numbers):
        if not self.table.awaited_extent(records, numbers):
            self.running.append((dataset, numbers, self.table.claim(records, numbers, [], 0)))

    def finish(self, dies=False):
        dataset, numbers, claim = self.running.pop(self.rng.randrange(len(self.running)))
        places, made = claim.places, RecordsMade()
        for number, address in dict(zip(numbers, places.addresses, strict=True)).items():
            size = self.sizes[name := dataset * COUNT + number]
            if address >= 0:
                assert (self.cells(address, size) == name).all()
                continue
            made.largest = max(made.largest, size)
            self.made, made.count, made.total = self.made + 1, made.count + 1, made.total + size
            if made.used + size <= places.size:
                self.cells(places.start + made.used, size)[:] = name
                made.numbers.append(number)
                made.addresses.append(places.start + made.used)
                made.used += size
        self.table.release(claim, None if dies else made)

    def epoch(self, dataset, records):
        """Returns how many records it had to make."""
        before = self.made
        for numbers in np.array(self.rng.sample(range(COUNT), COUNT)).reshape(-1, 10):
            self.now += 0.1
            self.start(dataset, records, numbers)
            self.finish()
        return self.made - before


@pytest.mark.parametrize("seed", range(4))
def test_a_record_that_a_task_was_promised_is_intact_and_the_budget_holds(seed):
    world = World(seed, largest=20_000)
    rng, blocks = world.rng, world.blocks
    sets = [world.table.add_reader(dataset) for dataset in range(2)]
    for _ in range(600):
        world.now += rng.choice([0.01] * 30 + [2, 40])
        if len(world.running) < rng.randint(1, 4):
            dataset = int(rng.random() < 0.2)
            world.start(dataset, sets[dataset], np.array(rng.choices(range(COUNT), k=6)))
        else:
            world.finish(dies=rng.random() < 0.1)
        if rng.random() < 0.03:
            blocks.resize(rng.randint(blocks.pinned_bytes, BUDGET))
        assert blocks.pinned_bytes <= blocks.arena.used == world.table.bytes <= blocks.capacity
    while world.running:
        world.finish()
    for dataset in range(2):
        world.table.remove_dataset(dataset)
    assert (blocks.arena.used, blocks.pinned_bytes) == (0, 0) and (world.arena == -1).all()


def test_two_datasets_in_use_keep_what_they_have_until_one_is_left():
    world = World(0, largest=20_000)
    sets = [world.table.add_reader(dataset) for dataset in range(2)]
    made = [[world.epoch(dataset, sets[dataset]) for dataset in range(2)] for _ in range(4)]
    assert made[0] == [COUNT, COUNT]
    assert made[2] == made[3] and made[3][0] < COUNT // 10 and COUNT // 2 < made[3][1] < COUNT
    world.table.remove_reader(sets[0])
    assert [world.epoch(1, sets[1]) for _ in range(4)][-1] == 0
