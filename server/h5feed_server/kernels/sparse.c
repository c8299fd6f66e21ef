/* Turns the values and the indices of sparse rows into dense rows. */
#include "kernels.h"

typedef struct {
    int64_t count;
    /* A value is so many numbers of one type: two where it is complex. */
    int64_t type, parts;
    const uint8_t *values, *indices;
    int64_t value_count, index_size;
    /* The columns of the matrix and, unless this is null, each one's place in a row or else -1. */
    int64_t columns;
    const int64_t *places;
    /* A dense row has `width` of those places, from its `origin` on and `step` bytes apart. */
    int64_t width;
    Ints length, target, step, origin;
} SparseRows;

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
                         int64_t destination_size, Fault *fault) {
    const SparseRows own = *rows; /* The compiler then knows that no write changes it. */
    int64_t width = width_of(type), size = parts * width, at = 0;
    for (int64_t row = 0; row < own.count; row++) {
        int64_t length = int_at(&own.length, row), step = int_at(&own.step, row);
        int64_t low = int_at(&own.target, row), high = low, target = low;
        uint64_t origin = (uint64_t)int_at(&own.origin, row);
        bool fits =
            widen(&low, &high, own.width, step) && low >= 0 && within(high, size, destination_size);
        if (!within(at, length, own.value_count) || (own.width && !fits))
            return OUT_OF_BOUNDS;
        if (step == size && own.width)
            memset(destination + target, 0, own.width * size);
        else
            for (int64_t column = 0; column < own.width; column++)
                memset(destination + target + column * step, 0, size);
        for (int64_t end = at + length; at < end; at++) {
            int64_t column = own.index_size == 4 ? ((const int32_t *)own.indices)[at]
                                                 : ((const int64_t *)own.indices)[at];
            if ((uint64_t)column >= (uint64_t)own.columns)
                return fault->at = at, OUT_OF_RANGE;
            column = own.places ? own.places[column] : column;
            uint64_t place = (uint64_t)column - origin;
            if (column >= 0 && place < (uint64_t)own.width)
                for (int64_t part = 0; part < parts * width; part += width)
                    add(type, destination + target + (int64_t)place * step + part,
                        own.values + at * size + part);
        }
    }
    return DONE;
}

/* Each row is zeroed just before its values arrive, so they find it in the cache. */
EXPORT Status scatter_rows(const SparseRows *rows, uint8_t *destination, int64_t size,
                           Fault *fault) {
    if ((rows->count && !within(0, rows->width, size)) || rows->columns < 0)
        return OUT_OF_BOUNDS;
    if (rows->type == F4 && rows->parts == 1)
        return scatter_as(rows, F4, 1, destination, size, fault);
    return scatter_as(rows, rows->type, rows->parts, destination, size, fault);
}
