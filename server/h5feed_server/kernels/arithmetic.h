/* The arithmetic that values can pass on their way. Their arrays here are dense and aligned.
 *
 * Each operation is rounded by itself, so that the results are NumPy's to the bit.
 */
#pragma once

#include "bytes.h"

/* Each array has `length` rows of a scale and an offset, and one record of `Limits`. */
typedef struct {
    int64_t type, arrays, length, fills;
    const void *scale, *offset;
    const double *limits;
} Unpacking;

typedef struct {
    double wrap, low, high, fills[];
} Limits;

/* Each of `period` entries serves `repeat` values of the destination in turn. Where that is one
 * value, the entries go on for `length`, so that a short period still makes long loops.
 */
typedef struct {
    int64_t type, result, repeat, period, length;
    const void *mean, *std;
} Normalization;

INLINE const Limits *limits_of(const Unpacking *unpacking, int64_t row) {
    return (const Limits *)(unpacking->limits + row / unpacking->length * (3 + unpacking->fills));
}

#define EACH for (int64_t at = 0; at < count; at++)

/* A compiler that knew this would mark missing values by masked stores, which are very slow. */
static const volatile float opaque_one = 1;

/* The values have the scale and the offset of one row or, if `along`, of that and the next ones. */
#define UNPACK(name, Number)                                                                       \
    static void name(const Unpacking *unpacking, int64_t row, bool along,                          \
                     const Number *restrict stored, Number *restrict results, int64_t count) {     \
        const Limits *limits = limits_of(unpacking, row);                                          \
        const double *scale = (const double *)unpacking->scale + row;                              \
        const double *offset = (const double *)unpacking->offset + row;                            \
        const double *next = limits->fills, *end = next + unpacking->fills;                        \
        Number wrap = limits->wrap, nan = __builtin_nan(""), one = opaque_one;                     \
        Number factor = *scale, shift = *offset, fill = next < end ? *next : nan;                  \
        double low = limits->low, high = limits->high;                                             \
        if (along) {                                                                               \
            EACH results[at] = WRAPPED * (Number)scale[at] + (Number)offset[at];                   \
        } else if (wrap) {                                                                         \
            EACH results[at] = WRAPPED * factor + shift;                                           \
        } else { /* The usual case takes its first fill value in the same loop. */                 \
            fill = next < end && fill == *next++ ? fill : nan;                                     \
            EACH results[at] = stored[at] * factor + (stored[at] == fill ? nan : shift);           \
        }                                                                                          \
        /* The fill value of an unsigned variable may be written with either sign. */              \
        for (; next < end; next++)                                                                 \
            if ((fill = *next) == *next)                                                           \
                EACH results[at] *= ((stored[at] == fill) | (WRAPPED == fill)) ? nan : one;        \
        if (low > -__builtin_inf() || high < __builtin_inf())                                      \
            EACH results[at] *= ((WRAPPED < low) | (WRAPPED > high)) ? nan : one;                  \
    }
#define WRAPPED (stored[at] + (stored[at] < 0 ? wrap : -0.0f))
UNPACK(unpack_floats, float)
UNPACK(unpack_doubles, double)
UNPACK(unpack_long_doubles, long double)

/* A long double holds every 64-bit integer. Returns the number of values before an overflow. */
static int64_t unpack_times(const Unpacking *unpacking, int64_t row, bool along,
                            const long double *stored, int64_t *results, int64_t count) {
    const Limits *limits = limits_of(unpacking, row);
    long double wrap = limits->wrap;
    EACH {
        long double value = stored[at] + (stored[at] < 0 ? wrap : 0);
        double rounded = value;
        bool missing = value != value || rounded < limits->low || rounded > limits->high;
        for (int64_t fill = 0; fill < unpacking->fills; fill++)
            missing |= (double)stored[at] == limits->fills[fill] || rounded == limits->fills[fill];
        results[at] = INT64_MIN;
        if (missing)
            continue;
        if (!(value >= -0x1p63L && value < 0x1p64L))
            return at;
        int64_t factor = ((const int64_t *)unpacking->scale)[row + along * at];
        __int128 whole = value < 0 ? (__int128)(int64_t)value : (__int128)(uint64_t)value;
        long double part = (value - (long double)whole) * factor;
        __int128 time = whole * factor + (int64_t)(part + (part < 0 ? -0.5L : 0.5L));
        time += ((const int64_t *)unpacking->offset)[row + along * at];
        if (time <= INT64_MIN || time > INT64_MAX)
            return at;
        results[at] = (int64_t)time;
    }
    return count;
}

/* Whole lines are computed in registers and written at once, so the division hides behind that. */
#define NORMALIZE(name, Stored, Number, Result)                                                    \
    INLINE void name(uint8_t *to, const Stored *values, const Number *mean, const Number *std,     \
                     int64_t step, int64_t count, bool streaming) {                                \
        enum { WIDE = 4 * LINE / sizeof(Result) };                                                 \
        Result line[WIDE];                                                                         \
        int64_t part = least(count, (int64_t)(-(uintptr_t)to % LINE / sizeof(Result)));            \
        streaming &= (uintptr_t)to % sizeof(Result) == 0;                                          \
        for (; count; part = least(count, WIDE)) {                                                 \
            if (part == WIDE) {                                                                    \
                for (int at = 0; at < WIDE; at++)                                                  \
                    line[at] = (Result)((values[at] - mean[at * step]) / std[at * step]);          \
                streaming ? stream_lines(to, (uint8_t *)line, sizeof line)                         \
                          : (void)memcpy(to, line, sizeof line);                                   \
            } else {                                                                               \
                for (int at = 0; at < part; at++)                                                  \
                    line[at] = (Result)((values[at] - mean[at * step]) / std[at * step]);          \
                memcpy(to, line, part * sizeof(Result));                                           \
            }                                                                                      \
            to += part * sizeof(Result), values += part, count -= part;                            \
            mean += part * step, std += part * step;                                               \
        }                                                                                          \
    }
NORMALIZE(normalize_bytes, uint8_t, float, float)
NORMALIZE(normalize_floats, float, float, float)
NORMALIZE(normalize_doubles, double, double, double)
NORMALIZE(normalize_to_floats, double, double, float)

#define NORMALIZE_WITH(name, Number)                                                               \
    do {                                                                                           \
        const Number *mean = (const Number *)how->mean + entry;                                    \
        const Number *std = (const Number *)how->std + entry;                                      \
        how->repeat == 1 ? name(to, (const void *)values, mean, std, 1, part, streaming)           \
                         : name(to, (const void *)values, mean, std, 0, part, streaming);          \
    } while (0)

/* `place` counts the values of the destination from some sample's first. */
static void normalize(const Normalization *how, uint8_t *to, uint64_t place, const uint8_t *values,
                      int64_t count, bool streaming) {
    int64_t width = width_of(how->type), result_width = width_of(how->result);
    for (int64_t part; count; count -= part, place += part) {
        int64_t entry = place / how->repeat % how->period;
        int64_t served = place % how->repeat;
        part = least(count, how->repeat == 1 ? how->length - entry : how->repeat - served);
        if (how->type == U1)
            NORMALIZE_WITH(normalize_bytes, float);
        else if (how->type == F4)
            NORMALIZE_WITH(normalize_floats, float);
        else if (how->result == F8)
            NORMALIZE_WITH(normalize_doubles, double);
        else
            NORMALIZE_WITH(normalize_to_floats, double);
        to += part * result_width, values += part * width;
    }
}
