/* Turns the values and the indices of sparse rows into dense rows, or aligns their columns. */
#include <stdlib.h>

#include "bytes.h"

typedef struct {
    int64_t count;
    /* A value is so many numbers of one type: two where it is complex. */
    int64_t type, parts;
    const uint8_t *values, *indices;
    int64_t value_count, index_size;
    /* Unless null, each of `tables` has the place in a row, or -1, of the first `known` columns. */
    const int32_t *places;
    int64_t tables, known;
    /* Unless null, the value for each place that a table's `placed` entries give no column. */
    const uint8_t *filler;
    const int32_t *columns;
    int64_t placed;
    /* A dense row has `width` of those places, from its `origin` on and `step` bytes apart. */
    int64_t width;
    /* Whether the destination is best written past the caches. */
    int64_t streamed;
    Ints length, stored_width, table, target, step, origin;
} SparseRows;

INLINE int64_t index_at(const SparseRows *rows, int64_t at) {
    return rows->index_size == 4 ? ((const int32_t *)rows->indices)[at]
                                 : ((const int64_t *)rows->indices)[at];
}

/* A valid column's place, or a negative number. */
INLINE int64_t place_of(const SparseRows *rows, int64_t table, int64_t column) {
    return column < rows->known ? rows->places[table * rows->known + column] : -1;
}

#define ADD(name, Number)                                                                          \
    case name: {                                                                                   \
        Number sum, term;                                                                          \
        memcpy(&sum, to, sizeof sum), memcpy(&term, from, sizeof term);                            \
        sum += term;                                                                               \
        memcpy(to, &sum, sizeof sum);                                                              \
        break;                                                                                     \
    }

/* An index may repeat in a row, and SciPy then sums too. */
INLINE void add(Type type, uint8_t *to, const uint8_t *from) {
    switch (type) {
    case I1: ADD(U1, uint8_t)
    case I2: ADD(U2, uint16_t)
    case I4: ADD(U4, uint32_t)
    case I8: ADD(U8, uint64_t)
    ADD(F4, float)
    ADD(F8, double)
    ADD(LONG, long double)
    case HALF: {
        uint16_t halves[2];
        float floats[2];
        memcpy(halves, to, 2), memcpy(halves + 1, from, 2);
        cast(HALF, F4, (uint8_t *)halves, (uint8_t *)floats, 2);
        floats[0] += floats[1];
        cast(F4, HALF, (uint8_t *)floats, (uint8_t *)halves, 1);
        memcpy(to, halves, 2);
        break;
    }
    default: *to |= *from;
    }
}

INLINE Status scatter_as(const SparseRows *rows, Type type, int64_t parts, uint8_t *destination,
                         int64_t destination_size, uint8_t *staged, Fault *fault) {
    const SparseRows own = *rows; /* The compiler then knows that no write changes it. */
    int64_t width = width_of(type), size = parts * width, at = 0;
    for (int64_t row = 0; row < own.count; row++) {
        int64_t length = int_at(&own.length, row), step = int_at(&own.step, row);
        int64_t low = int_at(&own.target, row), high = low, target = low;
        uint64_t origin = (uint64_t)int_at(&own.origin, row);
        bool fits =
            widen(&low, &high, own.width, step) && low >= 0 && within(high, size, destination_size);
        int64_t table = int_at(&own.table, row), columns = int_at(&own.stored_width, row);
        if (!within(at, length, own.value_count) || (own.width && !fits) || columns < 0 ||
            !within(table, 1, own.tables) || (own.filler && !within(origin, own.width, own.placed)))
            return OUT_OF_BOUNDS;
        bool dense = step == size && own.width;
        uint8_t *to = dense && staged ? staged : destination + (own.width ? target : 0);
        if (dense)
            memset(to, 0, own.width * size);
        else
            for (int64_t column = 0; column < own.width; column++)
                memset(to + column * step, 0, size);
        for (int64_t place = 0; own.filler && place < own.width; place++)
            if (own.columns[table * own.placed + origin + place] < 0)
                memcpy(to + place * step, own.filler, size);
        for (int64_t end = at + length; at < end; at++) {
            int64_t column = index_at(&own, at);
            if ((uint64_t)column >= (uint64_t)columns)
                return fault->at = at, OUT_OF_RANGE;
            column = own.places ? place_of(&own, table, column) : column;
            uint64_t place = (uint64_t)column - origin;
            if (column >= 0 && place < (uint64_t)own.width)
                for (int64_t part = 0; part < parts * width; part += width)
                    add(type, to + (int64_t)place * step + part, own.values + at * size + part);
        }
        if (to == staged)
            stream(destination + target, staged, own.width * size);
    }
    return DONE;
}

/* Each row is zeroed just before its values arrive, so they find it in the cache. A streamed row is
 * made apart, which spares fetching the destination's lines.
 */
EXPORT Status scatter_rows(const SparseRows *rows, uint8_t *destination, int64_t size,
                           Fault *fault) {
    enum { LEAST_STAGED = 16 * LINE, MOST_STAGED = 256 << 10 };
    if (!rows->count)
        return DONE;
    if (!within(0, rows->width, size))
        return OUT_OF_BOUNDS;
    int64_t bytes = rows->width * rows->parts * width_of(rows->type);
    bool stages = rows->streamed && bytes >= LEAST_STAGED && bytes <= MOST_STAGED;
    uint8_t *staged = stages ? malloc(bytes) : NULL;
    Status status;
    if (rows->type == F4 && rows->parts == 1)
        status = scatter_as(rows, F4, 1, destination, size, staged, fault);
    else
        status = scatter_as(rows, rows->type, rows->parts, destination, size, staged, fault);
    end_streaming();
    free(staged);
    return status;
}

INLINE void put_entry(const SparseRows *rows, int64_t size, uint8_t *values, uint8_t *indices,
                      int64_t to, int64_t from, int64_t place) {
    size == 4 ? memcpy(values + to * 4, rows->values + from * 4, 4)
              : memcpy(values + to * size, rows->values + from * size, size);
    if (rows->index_size == 4)
        ((int32_t *)indices)[to] = (int32_t)place;
    else
        ((int64_t *)indices)[to] = place;
}

/* Writes the entries that have a place, each row's in the order of those, and where each row ends.
 * A row marks its places in a bitmap, which is then read in order. Repeated ones are chained.
 */
EXPORT Status align_rows(const SparseRows *rows, uint8_t *values, uint8_t *indices, int64_t *ends) {
    const SparseRows own = *rows;
    int64_t size = own.parts * width_of(own.type), kept = 0;
    uint64_t *marks = calloc(own.placed / 64 + 1, sizeof *marks);
    int32_t *first = malloc(own.placed * sizeof *first + 1);
    int32_t *next = malloc(own.value_count * sizeof *next + 1);
    Status status = marks && first && next ? DONE : NO_MEMORY;
    for (int64_t row = 0, start = 0; row < own.count && status == DONE; ends[row++] = kept) {
        int64_t length = int_at(&own.length, row), table = int_at(&own.table, row);
        int64_t low = own.placed, high = -1;
        if (!within(start, length, own.value_count) || !within(table, 1, own.tables) ||
            length > INT32_MAX) {
            status = OUT_OF_BOUNDS;
            break;
        }
        for (int32_t entry = (int32_t)length - 1; entry >= 0; entry--) {
            int64_t column = index_at(&own, start + entry);
            int64_t place = column < 0 ? -1 : place_of(&own, table, column);
            if ((uint64_t)place >= (uint64_t)own.placed)
                continue;
            uint64_t word = marks[place >> 6], bit = 1ull << (place & 63);
            next[entry] = word & bit ? first[place] : -1;
            first[place] = entry, marks[place >> 6] = word | bit;
            low = least(low, place), high = -least(-high, -place);
        }
        for (int64_t at = low >> 6; at * 64 <= high; marks[at++] = 0)
            for (uint64_t word = marks[at]; word; word &= word - 1) {
                int64_t place = at * 64 + __builtin_ctzll(word);
                for (int32_t entry = first[place]; entry >= 0; entry = next[entry])
                    put_entry(&own, size, values, indices, kept++, start + entry, place);
            }
        start += length;
    }
    free(marks), free(first), free(next);
    return status;
}
