/* Casts between number types, as NumPy makes them. Rounding is allowed, and a value that would wrap
 * around, or become infinite or a number, does not fit. All arrays here are dense and aligned.
 */
#include "kernels.h"

int64_t width_of(Type type) {
    static const int64_t widths[] = {1, 2, 4, 8, 1, 2, 4, 8, 4, 8, sizeof(long double), 2, 1, 1};
    return widths[type];
}

#define SWAP_EACH(bits)                                                                            \
    for (int64_t at = 0; at < count; at++)                                                         \
        ((uint##bits##_t *)values)[at] = __builtin_bswap##bits(((uint##bits##_t *)values)[at]);

void swap_bytes(uint8_t *values, int64_t count, int64_t width) {
    if (width == 2) {
        SWAP_EACH(16)
    } else if (width == 4) {
        SWAP_EACH(32)
    } else if (width == 8) {
        SWAP_EACH(64)
    } else {
        for (uint8_t *value = values; value < values + count * width; value += width)
            for (int64_t low = 0, high = width - 1; low < high; low++, high--) {
                uint8_t byte = value[low];
                value[low] = value[high], value[high] = byte;
            }
    }
}

/* Each of these sets `result` and `fits` from `value`, which is of the type `From`. */
#define TO_INTEGER(From, To, lowest, highest)                                                      \
    if ((From)0.5) {                                                                               \
        /* Unlike the largest integer, the one after it is a power of two, which floats hold. */   \
        __typeof__(value + 0.0f) low = (lowest), end = 2.0f * ((highest) / 2 + 1);                 \
        fits = ((value + 0.0f >= low) | (value + 0.0f > low - 1)) & (value + 0.0f < end);          \
        result = (To)(fits ? value : 0);                                                           \
    } else {                                                                                       \
        result = (To)value;                                                                        \
        fits = ((From)result == value) & ((result > 0) == (value > 0));                            \
    }
#define TO_FLOAT(From, To, ...)                                                                    \
    result = (To)value;                                                                            \
    fits = sizeof(To) >= sizeof(From) || (result - result == 0) == (value - value == 0);
#define TO_BOOL(From, To, ...)                                                                     \
    result = value != 0;                                                                           \
    fits = !__builtin_isnan(value + 0.0f);

#define FROM(name, From, rule, To, ...)                                                            \
    case name:                                                                                     \
        for (int64_t at = 0; at < count; at++) {                                                   \
            From value = ((const From *)source)[at];                                               \
            To result;                                                                             \
            int fits;                                                                              \
            rule(From, To, __VA_ARGS__) ((To *)target)[at] = result;                               \
            misfits |= !fits;                                                                      \
        }                                                                                          \
        break;
#define TO(name, ...)                                                                              \
    case name:                                                                                     \
        switch (from) {                                                                            \
            FROM(U1, uint8_t, __VA_ARGS__) FROM(U2, uint16_t, __VA_ARGS__)                         \
            FROM(U4, uint32_t, __VA_ARGS__) FROM(U8, uint64_t, __VA_ARGS__)                        \
            FROM(I1, int8_t, __VA_ARGS__) FROM(I2, int16_t, __VA_ARGS__)                           \
            FROM(I4, int32_t, __VA_ARGS__) FROM(I8, int64_t, __VA_ARGS__)                          \
            FROM(F4, float, __VA_ARGS__) FROM(F8, double, __VA_ARGS__)                             \
            FROM(LONG, long double, __VA_ARGS__)                                                   \
            default: break;                                                                        \
        }                                                                                          \
        break;

/* One loop for each pair of the types that C has, so that the compiler can vectorise each. */
static bool cast_native(Type from, Type to, const void *restrict source, void *restrict target,
                        int64_t count) {
    int misfits = 0;
    switch (to) {
    TO(U1, TO_INTEGER, uint8_t, 0, UINT8_MAX)
    TO(U2, TO_INTEGER, uint16_t, 0, UINT16_MAX)
    TO(U4, TO_INTEGER, uint32_t, 0, UINT32_MAX)
    TO(U8, TO_INTEGER, uint64_t, 0, UINT64_MAX)
    TO(I1, TO_INTEGER, int8_t, INT8_MIN, INT8_MAX)
    TO(I2, TO_INTEGER, int16_t, INT16_MIN, INT16_MAX)
    TO(I4, TO_INTEGER, int32_t, INT32_MIN, INT32_MAX)
    TO(I8, TO_INTEGER, int64_t, INT64_MIN, INT64_MAX)
    TO(F4, TO_FLOAT, float, 0)
    TO(F8, TO_FLOAT, double, 0)
    TO(LONG, TO_FLOAT, long double, 0)
    TO(BOOL, TO_BOOL, uint8_t, 0)
    default: break;
    }
    return !misfits;
}

INLINE float from_half(uint16_t half) {
    union { uint32_t bits; float value; } normal, small;
    uint32_t magnitude = (uint32_t)(half & 0x7FFF) << 13, exponent = half & 0x7C00;
    normal.bits = magnitude + (exponent == 0x7C00 ? 224u << 23 : 112u << 23);
    /* A subnormal half is the difference of two normal floats. */
    small.bits = magnitude + (113u << 23);
    small.value -= 0x1p-14f;
    normal.bits = (exponent ? normal.bits : small.bits) | (uint32_t)(half & 0x8000) << 16;
    return normal.value;
}

/* Rounds to the nearest half, and to the even one of two. */
INLINE uint16_t to_half(double value) {
    union { uint64_t bits; double value; } whole = {.value = value}, small;
    uint64_t magnitude = whole.bits & INT64_MAX, mantissa = magnitude >> 42 & 0x3FF;
    uint64_t normal = (magnitude - (1008ull << 52) + (1ull << 41) - 1 + (mantissa & 1)) >> 42;
    /* In this sum the last bit is worth the smallest half, so the processor does the rounding. */
    small.value = __builtin_fabs(value) + 0x1p28;
    uint64_t result = __builtin_fabs(value) < 0x1p-14 ? small.bits & 0x7FF : normal;
    result = __builtin_fabs(value) >= 65520 ? 0x7C00 : result;
    result = value != value ? 0x7C00 | (mantissa ? mantissa : 1) : result;
    return (uint16_t)(result | (whole.bits >> 48 & 0x8000));
}

/* Returns whether all values fit. Halves go through floats and doubles, which hold them exactly. */
bool cast(Type from, Type to, const uint8_t *source, uint8_t *target, int64_t count) {
    enum { STEP = 512 };
    if (from != HALF && to != HALF)
        return cast_native(from == BOOL ? U1 : from, to, source, target, count);
    int fits = 1;
    for (int64_t done = 0; done < count; done += STEP) {
        int64_t step = least(STEP, count - done);
        const uint8_t *values = source + done * width_of(from);
        uint8_t *results = target + done * width_of(to);
        if (from == HALF) {
            float floats[STEP];
            for (int64_t at = 0; at < step; at++)
                floats[at] = from_half(((const uint16_t *)values)[at]);
            fits &= cast(F4, to, (uint8_t *)floats, results, step);
        } else {
            double doubles[STEP];
            fits &= cast(from, F8, values, (uint8_t *)doubles, step);
            for (int64_t at = 0; at < step; at++) {
                ((uint16_t *)results)[at] = to_half(doubles[at]);
                fits &=
                    !((__builtin_fabs(doubles[at]) >= 65520) & (doubles[at] - doubles[at] == 0));
            }
        }
    }
    return fits;
}
