/* The table of the cache's entries, which all workers search and change without any lock.
 *
 * A slot gets its id once, and keeps it. Its value is a reference to an entry, or a worker's claim
 * to make that entry. Nothing is ever removed: a reference ends when its extent's generation moves
 * on, and a claim or a pin ends when its worker's task number does. So one write evicts an extent,
 * and one write clears all that a dead worker held. Whatever is lost in a race is made again.
 *
 * Nothing here comes from a file, so seats, extents and ids are trusted. No id is 0.
 */
#include <stdatomic.h>

#include "kernels.h"

enum { EXTENTS = 1 << 16, GRAIN = 64, OFFSET_BITS = 23, EXTENT_BITS = 16 };
enum { ABSENT = -1, CLAIMED = -2, CROWDED = -3, BUSY = -4 };

#define CLAIM (1ull << 63)
#define RELEASED 1u

typedef struct {
    _Atomic int64_t generation, entries, used;
    int64_t start, size;
} Extent;

typedef struct {
    _Atomic uint32_t task, padding[15];
    /* For each extent, the number of the latest task that has used it. */
    _Atomic uint32_t pins[EXTENTS];
} Seat;

/* The start of the arena. The table lies in an extent, and moves to another when it grows. */
typedef struct {
    _Atomic uint64_t table, previous;
    _Atomic int64_t filled;
    int64_t seat_count, padding[4];
    Extent extents[EXTENTS];
    Seat seats[];
} Arena;

typedef struct {
    _Atomic uint64_t id, value;
} Slot;

typedef struct {
    Slot *slots;
    uint64_t count;
} Table;

INLINE int64_t extent_of(uint64_t reference) { return reference >> OFFSET_BITS & (EXTENTS - 1); }

INLINE bool is_live(Arena *arena, uint64_t reference) {
    int64_t generation = (int64_t)(reference >> (OFFSET_BITS + EXTENT_BITS));
    return generation && arena->extents[extent_of(reference)].generation == generation;
}

/* The dispatcher moves the generation on and then reads the pins, and a worker does the reverse. So
 * at least one of them sees the other. Returns the address, or ABSENT.
 */
EXPORT int64_t pin(Arena *arena, int64_t seat, uint64_t reference, int64_t now) {
    Seat *own = arena->seats + seat;
    int64_t number = extent_of(reference);
    if (!is_live(arena, reference))
        return ABSENT;
    if (own->pins[number] != own->task) {
        own->pins[number] = own->task;
        atomic_store_explicit(&arena->extents[number].used, now, memory_order_relaxed);
        if (!is_live(arena, reference))
            return ABSENT;
    }
    return arena->extents[number].start + (int64_t)(reference & ((1 << OFFSET_BITS) - 1)) * GRAIN;
}

/* Evicts an extent, unless that has been done, and returns whether a task may still be using it. */
EXPORT bool retire(Arena *arena, int64_t number) {
    arena->extents[number].generation = 0;
    bool pinned = false;
    for (Seat *seat = arena->seats; seat < arena->seats + arena->seat_count; seat++)
        pinned |= seat->pins[number] == seat->task;
    return pinned;
}

/* Ends all pins and claims of a worker's present task. */
EXPORT void end_task(Arena *arena, int64_t seat) {
    if (!++arena->seats[seat].task)
        arena->seats[seat].task = 1;
}

static Table table_at(Arena *arena, int64_t seat, uint64_t reference) {
    int64_t start =
        seat < 0 ? arena->extents[extent_of(reference)].start : pin(arena, seat, reference, 0);
    if (!reference || start == ABSENT)
        return (Table){NULL, 0};
    return (Table){(Slot *)((uint8_t *)arena + start),
                   arena->extents[extent_of(reference)].size / sizeof(Slot)};
}

INLINE uint64_t home_of(Table table, uint64_t id) {
    return (uint64_t)((unsigned __int128)scramble(id) * table.count >> 64);
}

/* The slot with this id, or null. A new one is taken only while fewer than `most` are filled. */
INLINE Slot *slot_of(Arena *arena, Table table, uint64_t id, uint64_t most) {
    uint64_t at = home_of(table, id);
    for (uint64_t tries = table.count; tries; tries--, at = at + 1 < table.count ? at + 1 : 0) {
        uint64_t found = table.slots[at].id;
        if (!found && (uint64_t)arena->filled >= most)
            return NULL;
        if (!found && atomic_compare_exchange_strong(&table.slots[at].id, &found, id)) {
            arena->filled++;
            found = id;
        }
        if (found == id)
            return table.slots + at;
    }
    return NULL;
}

/* Whether a value is a reference or a claim that still holds. */
INLINE bool holds(Arena *arena, uint64_t value) {
    return value & CLAIM ? arena->seats[value >> 32 & 0xFFFF].task == (uint32_t)value
                         : is_live(arena, value);
}

/* Gives each entry's address, and pins it. Of those that are absent, it claims up to `claims`. For
 * one that another worker is making it gives BUSY less that worker's claim.
 */
EXPORT void find_entries(Arena *arena, int64_t seat, int64_t now, const int64_t *ids,
                         int64_t *found, int64_t count, int64_t claims) {
    Table table = table_at(arena, seat, arena->table);
    Table previous = table_at(arena, seat, arena->previous);
    uint64_t own = CLAIM | (uint64_t)seat << 32 | arena->seats[seat].task;
    for (int64_t at = 0; at < count; at++) {
        if (at + 8 < count && table.slots)
            __builtin_prefetch(table.slots + home_of(table, ids[at + 8]));
        Slot *slot = slot_of(arena, table, ids[at], 0), *old;
        uint64_t seen = slot ? slot->value : 0, value = seen;
        if (!value && (old = slot_of(arena, previous, ids[at], 0)))
            value = old->value;
        if (value & CLAIM)
            found[at] =
                value != own && holds(arena, value) ? BUSY - (int64_t)(value & ~CLAIM) : ABSENT;
        else
            found[at] = pin(arena, seat, value, now);
        if (found[at] != ABSENT || !claims)
            continue;
        if (!slot && !(slot = slot_of(arena, table, ids[at], table.count / 4 * 3)))
            found[at] = CROWDED;
        else if (atomic_compare_exchange_strong(&slot->value, &seen, own))
            found[at] = CLAIMED, claims--;
        else
            at--; /* Another worker was quicker, so this entry is looked at again. */
    }
}

/* Ends claims. The entries lie at these offsets from a reference, or nowhere if that is 0. */
EXPORT void publish_entries(Arena *arena, int64_t seat, uint64_t reference, const int64_t *ids,
                            const int64_t *offsets, int64_t count) {
    Table table = table_at(arena, seat, arena->table);
    uint64_t own = CLAIM | (uint64_t)seat << 32 | arena->seats[seat].task;
    for (int64_t at = 0; at < count; at++) {
        Slot *slot = slot_of(arena, table, ids[at], table.count / 8 * 7);
        /* A reference cannot name an entry that lies too far into a huge extent. */
        if (slot && reference && offsets[at] < GRAIN << OFFSET_BITS)
            slot->value = reference + (uint64_t)offsets[at] / GRAIN;
        else if (slot && (slot->value == own || !slot->value))
            slot->value = RELEASED;
    }
    if (reference)
        arena->extents[extent_of(reference)].entries += count;
}

/* Makes an extent of zeros the table. Searches go on to the previous one until that is moved. */
EXPORT void replace_table(Arena *arena, uint64_t reference) {
    arena->previous = arena->table;
    arena->filled = 0;
    arena->table = reference;
}

/* Carries over what still holds in some of the previous table's slots. */
EXPORT void move_slots(Arena *arena, int64_t start, int64_t stop) {
    Table table = table_at(arena, -1, arena->table);
    Table previous = table_at(arena, -1, arena->previous);
    for (int64_t at = start; at < least(stop, (int64_t)previous.count); at++) {
        uint64_t value = previous.slots[at].value, none = 0;
        Slot *slot =
            holds(arena, value) ? slot_of(arena, table, previous.slots[at].id, table.count) : NULL;
        if (slot)
            atomic_compare_exchange_strong(&slot->value, &none, value);
    }
}
