"""The table of the cache's entries, with the test in the dispatcher's place."""

import mmap
import multiprocessing

import numpy as np
import pytest

from h5feed_server.kernels.library import SharedTable

pytestmark = pytest.mark.usefixtures("each_build")
ABSENT, CLAIMED, CROWDED = SharedTable.ABSENT, SharedTable.CLAIMED, SharedTable.CROWDED
SEATS, GRAIN, SLOT, EXTENT = 3, SharedTable.GRAIN, 16, 1 << 20


class Arena:
    """Its extents lie a mebibyte apart, and forked processes share it."""

    def __init__(self, slots=4096):
        self.bytes = np.frombuffer(mmap.mmap(-1, 64 * EXTENT), np.uint8)
        self.table = SharedTable(self.bytes, SEATS)
        for seat in range(SEATS):
            self.table.end_task(seat)
        self.table.replace(self.grant(0, size=slots * SLOT))

    def start(self, extent):
        return SharedTable.size(SEATS) + extent * EXTENT

    def grant(self, extent, generation=1, size=EXTENT):
        self.table.extents[extent] = generation, 0, 0, self.start(extent), size
        return SharedTable.reference(extent, generation)

    def find(self, seat, ids, claims=0):
        return self.table.find(seat, 0, np.array(ids), claims).tolist()


def test_the_table_is_a_dict_through_evictions_and_growth(rng):
    arena, kept, generations = Arena(), {}, dict.fromkeys(range(40, 48), 1)
    table, pool = arena.table, rng.integers(1, 2**63, 1500)
    references = {extent: arena.grant(extent) for extent in generations}
    for turn in range(300):
        extent, ids = int(rng.integers(40, 48)), rng.choice(pool, 20, replace=False)
        offsets = rng.integers(0, EXTENT // GRAIN, 20) * GRAIN
        table.publish(turn % SEATS, ids, references[extent], offsets)
        places = [(extent, arena.start(extent) + offset) for offset in offsets.tolist()]
        kept.update(zip(ids.tolist(), places, strict=True))
        if rng.random() < 0.1:
            table.retire(extent)
            kept = {number: place for number, place in kept.items() if place[0] != extent}
            generations[extent] += 1
            references[extent] = arena.grant(extent, generations[extent])
        if turn % 50 == 10:
            table.replace(arena.grant(1 + turn // 50, size=(4096 + turn) * SLOT))
        elif 10 < turn % 50 <= 30:
            table.move_slots((turn % 50 - 11) * 250, (turn % 50 - 10) * 250)
        elif turn % 50 == 31:
            table.drop_previous()
            table.retire(turn // 50)
        asked = pool[turn % 5 :: 5].tolist()
        assert arena.find(0, asked) == [kept.get(number, (0, ABSENT))[1] for number in asked]
    assert len(kept) <= table.filled < len(pool)


@pytest.mark.parametrize("ending", ["published", "released", "task ended"])
@pytest.mark.parametrize("moved", [None, 0, 4096], ids=["one table", "moving", "moved"])
def test_a_claim_keeps_others_off_until_it_ends(ending, moved):
    arena, ids = Arena(), np.array([7])
    assert arena.find(1, [7, 8], claims=1) == [CLAIMED, ABSENT]
    if moved is not None:
        arena.table.replace(arena.grant(1))
        arena.table.move_slots(0, moved)
    if moved != 0:  # A worker that gives up a claim leaves another's alone.
        arena.table.publish(2, ids, 0, ids)
    [busy] = arena.find(2, ids, claims=1)
    assert busy <= SharedTable.BUSY and arena.table.seat_of(busy) == 1
    if ending == "task ended":
        arena.table.end_task(1)
        assert arena.table.seat_of(busy) is None
    else:
        arena.table.publish(1, ids, arena.grant(2) if ending == "published" else 0, np.array([128]))
    assert arena.find(2, ids, claims=1) == [
        arena.start(2) + 128 if ending == "published" else CLAIMED
    ]


def test_a_full_or_a_missing_table_gives_no_claims():
    arena = Arena(slots=16)
    assert arena.find(0, range(1, 21), claims=20) == [CLAIMED] * 12 + [CROWDED] * 8
    arena.table.replace(0)
    arena.table.drop_previous()
    arena.table.publish(0, np.array([1]), arena.grant(1), np.array([0]))
    assert arena.find(0, range(1, 21), claims=20) == [CROWDED] * 20


def test_an_evicted_extent_is_pinned_until_every_task_that_used_it_has_ended():
    arena = Arena()
    table, reference = arena.table, arena.grant(5, SharedTable.LAST_GENERATION)
    table.publish(0, np.array([1]), reference, np.array([0]))
    assert table.pin(1, 123, reference) == arena.start(5) and table.extents[5]["used"] == 123
    assert arena.find(2, [1]) == [arena.start(5)]
    assert table.retire(5)
    assert table.pin(0, 0, reference) == ABSENT and arena.find(2, [1]) == [ABSENT]
    table.end_task(1)
    assert table.retire(5)
    table.end_task(2)
    assert not table.retire(5)


def test_an_entry_too_far_into_its_extent_is_not_taken_for_one_in_the_next():
    """An entry of 512 MiB has an extent of its own, whose last page may have room for another."""
    arena, offsets = Arena(), np.array([2**29 - GRAIN, 2**29])
    reference, _ = arena.grant(1, size=2**29 + 4096), arena.grant(2)
    assert arena.find(0, [1, 2], claims=2) == [CLAIMED, CLAIMED]
    arena.table.publish(0, np.array([1, 2]), reference, offsets)
    assert arena.find(1, [1, 2]) == [arena.start(1) + offsets[0], ABSENT]


def make_entries(arena, seat, ids, barrier):
    """Makes what it can claim, and checks what the others have made."""
    table, words, used = arena.table, arena.bytes.view(np.int64), 0
    reference = SharedTable.reference(10 + seat, 1)
    barrier.wait()
    for part in np.split(ids, 20):
        while (found := table.find(seat, 0, part, claims=200)).min() < 0:
            own = part[found == CLAIMED]
            offsets = (used + np.arange(len(own))) * GRAIN
            words[(arena.start(10 + seat) + offsets) // 8], used = own, used + len(own)
            table.publish(seat, own, reference, offsets)
            table.end_task(seat)
        assert np.array_equal(words[found // 8], part)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("growing", [False, True], ids=["one table", "growing"])
def test_processes_that_race_for_entries_find_the_right_ones(rng, growing):
    arena, ids = Arena(slots=4096 if growing else 20000), rng.integers(1, 2**63, 10000)
    for seat in range(SEATS):
        arena.grant(10 + seat)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(SEATS + 1)
    workers = [
        context.Process(target=make_entries, args=(arena, seat, ids, barrier), daemon=True)
        for seat in range(SEATS)
    ]
    for worker in workers:
        worker.start()
    barrier.wait(30)
    for extent in range(1, 5) if growing else ():
        while arena.table.filled < 2000 * extent:
            pass
        arena.table.replace(arena.grant(extent, size=4096 * (extent + 1) * SLOT))
        arena.table.move_slots(0, 2**20)
        arena.table.drop_previous()
        arena.table.retire(extent - 1)
    for worker in workers:
        worker.join(30)
    assert [worker.exitcode for worker in workers] == [0] * SEATS
    # Only a change of tables may lose a claim, and so have an entry made twice.
    made = arena.table.extents["entries"].sum()
    assert made >= len(ids) if growing else made == len(ids)
