/* What all kernels share. `library.py` is their only caller, and packs these structures.
 *
 * A kernel trusts the addresses and the lengths of its buffers, and nothing else. Every offset and
 * index may come from a damaged file, so it is checked before it is used.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

typedef enum { DONE, OUT_OF_BOUNDS, OUT_OF_RANGE, NO_MEMORY } Status;

/* One integer for each of many things: those in an array, or else an arithmetic series. */
typedef struct {
    const int64_t *values;
    int64_t first, step;
} Ints;

/* Says what a kernel has stopped at: a member or an entry, and the bytes of its value. */
typedef struct {
    int64_t at;
    uint8_t value[16];
} Fault;

/* The number types. Those of `conversions.py` are in the same order. */
typedef enum { U1, U2, U4, U8, I1, I2, I4, I8, F4, F8, LONG, HALF, BOOL, RAW } Type;

INLINE int64_t int_at(const Ints *ints, int64_t index) {
    if (ints->values)
        return ints->values[index];
    return (int64_t)((uint64_t)ints->first + (uint64_t)ints->step * (uint64_t)index);
}

INLINE int64_t least(int64_t one, int64_t other) { return one < other ? one : other; }

/* Whether `size` bytes at `start` lie within a buffer of `length` bytes. */
INLINE bool within(int64_t start, int64_t size, int64_t length) {
    return start >= 0 && size >= 0 && start <= length && size <= length - start;
}

/* Widens the range from `*low` to before `*high` by `count` steps. False means an overflow. */
INLINE bool widen(int64_t *low, int64_t *high, int64_t count, int64_t stride) {
    int64_t reach, *end = stride < 0 ? low : high;
    return !__builtin_mul_overflow(count - 1, stride, &reach) &&
           !__builtin_add_overflow(*end, reach, end);
}

/* SplitMix64's finaliser. */
INLINE uint64_t scramble(uint64_t value) {
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return value ^ value >> 31;
}

/* casts.c */
int64_t width_of(Type type);
void swap_bytes(uint8_t *values, int64_t count, int64_t width);
bool cast(Type from, Type to, const uint8_t *source, uint8_t *target, int64_t count);
