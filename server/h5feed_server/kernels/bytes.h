/* The ways to move a run of bytes: as they are, past the caches, un-shuffled, or checked. */
#pragma once

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { LINE = 64, PIECE = 512 };

/* Writes past the processor's caches, which spares fetching each line only to overwrite it. */
INLINE void stream(uint8_t *to, const uint8_t *from, int64_t size) {
#ifdef __x86_64__
    int64_t head = least(size, (int64_t)(-(uintptr_t)to % LINE));
    if (head)
        memcpy(to, from, head);
    for (to += head, from += head, size -= head; size >= LINE; to += LINE, from += LINE, size -= LINE)
#ifdef __AVX2__
        for (int at = 0; at < LINE; at += 32)
            _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
#else
        for (int at = 0; at < LINE; at += 16)
            _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
#endif
#endif
    if (size)
        memcpy(to, from, size);
}

/* Orders what `stream` has written before whatever tells another process of it. */
INLINE void end_streaming(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

/* For short runs, a call of `memcpy` would take longer than the copy. */
INLINE void copy_run(uint8_t *to, const uint8_t *from, int64_t size, bool streaming) {
    if (streaming) {
        stream(to, from, size);
    } else if (size >= 32 && size <= 512) {
        for (int64_t at = 0; at < size - 32; at += 32)
            memcpy(to + at, from + at, 32);
        memcpy(to + size - 32, from + size - 32, 32);
    } else {
        memcpy(to, from, size);
    }
}

#define COPY_EACH(size)                                                                            \
    for (int64_t at = 0; at < count; at++)                                                         \
        copy_run(to + at * to_stride, from + at * from_stride, size, streaming);                   \
    break;

INLINE void copy_runs(uint8_t *to, int64_t to_stride, const uint8_t *from, int64_t from_stride,
                      int64_t count, int64_t size, bool streaming) {
    switch (streaming ? 0 : size) {
    case 1: COPY_EACH(1)
    case 2: COPY_EACH(2)
    case 4: COPY_EACH(4)
    case 8: COPY_EACH(8)
    case 16: COPY_EACH(16)
    default: COPY_EACH(size)
    }
}

INLINE void interleave(uint8_t *restrict to, const uint8_t *restrict planes, int64_t plane,
                       int64_t count, int64_t width) {
    for (int64_t at = 0; at < count; at++)
        for (int64_t byte = 0; byte < width; byte++)
            to[at * width + byte] = planes[byte * plane + at];
}

/* Copies bytes of a chunk that HDF5's shuffle filter has laid out as one plane for each byte of an
 * element. `offset` and `size` count the bytes as they were before that.
 */
static inline void unshuffle(uint8_t *to, const uint8_t *chunk, int64_t chunk_size, int64_t width,
                             int64_t offset, int64_t size) {
    int64_t plane = chunk_size / width, first = offset / width, whole = 0;
    if (offset == first * width) {
        whole = size / width;
        switch (width) {
        case 2: interleave(to, chunk + first, plane, whole, 2); break;
        case 4: interleave(to, chunk + first, plane, whole, 4); break;
        case 8: interleave(to, chunk + first, plane, whole, 8); break;
        default: interleave(to, chunk + first, plane, whole, width);
        }
    }
    /* HDF5 leaves in place the bytes past the last whole element. */
    for (int64_t at = offset + whole * width; at < offset + size; at++)
        to[at - offset] = chunk[at < plane * width ? at % width * plane + at / width : at];
}

extern uint32_t piece_keys[PIECE / 4];

/* The NH hash of UMAC, cut to 32 bits. It misses a change once in about two billion times, like a
 * CRC, and takes a fraction of the time. A short piece is filled up with zeros.
 */
INLINE uint32_t checksum(const uint32_t *piece, uint64_t salt) {
    enum { HALFWAY = PIECE / 8 };
    uint64_t sum = 0;
    for (int at = 0; at < HALFWAY; at++)
        sum += (uint64_t)(piece[at] + piece_keys[at]) * (piece[at + HALFWAY] + piece_keys[at + HALFWAY]);
    return (uint32_t)scramble(sum + scramble(salt));
}

INLINE void take_piece(uint32_t *piece, const uint8_t *from, int64_t size) {
    if (size == PIECE) {
        copy_run((uint8_t *)piece, from, PIECE, false);
    } else {
        memset(piece, 0, PIECE);
        memcpy(piece, from, size);
    }
}

/* Covers which entry of which file a piece is of, so that no other one passes for it. */
INLINE uint64_t salt_of(int64_t key, int64_t entry, int64_t row_size) {
    return scramble(scramble((uint64_t)key + (uint64_t)entry) + (uint64_t)row_size);
}
