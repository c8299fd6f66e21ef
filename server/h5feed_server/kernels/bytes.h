/* The ways to move a run of bytes: as they are, past the caches, un-shuffled, or checked. */
#pragma once

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { LINE = 64, PIECE = 256 };

/* Writes past the processor's caches, which spares fetching each line only to overwrite it. */
INLINE void stream_lines(uint8_t *to, const uint8_t *from, int64_t size) {
#ifdef __AVX2__
    for (int64_t at = 0; at < size; at += 32)
        _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
#elif defined(__x86_64__)
    for (int64_t at = 0; at < size; at += 16)
        _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
#else
    memcpy(to, from, size);
#endif
}

/* The same for a run that may begin and end within a line. */
INLINE void stream(uint8_t *to, const uint8_t *from, int64_t size) {
    int64_t head = least(size, (int64_t)(-(uintptr_t)to % LINE));
    int64_t end = size - (size - head) % LINE;
    if (head)
        memcpy(to, from, head);
    stream_lines(to + head, from + head, end - head);
    if (end < size)
        memcpy(to + end, from + end, size - end);
}

/* Orders what `stream` has written before whatever tells another process of it. */
INLINE void end_streaming(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}

/* For short runs, a call of `memcpy` would take longer than the copy. */
INLINE void copy_run(uint8_t *to, const uint8_t *from, int64_t size, bool streaming) {
    /* Streaming a part of a line costs more than it spares, unless many whole ones follow. */
    if (streaming && (size >= 16 * LINE || ((uintptr_t)to | (uintptr_t)size) % LINE == 0)) {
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
    _Pragma("GCC unroll 4") for (int64_t at = 0; at < count; at++)                                 \
        copy_run(to + at * to_stride, from + at * from_stride, size, streaming);                   \
    break;

INLINE void copy_runs(uint8_t *to, int64_t to_stride, const uint8_t *from, int64_t from_stride,
                      int64_t count, int64_t size, bool streaming) {
    switch (size) {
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

/* Copies one piece, and returns the checksum of the very bytes that it has written. That is the NH
 * hash of UMAC, cut to 32 bits, which misses a change once in about two billion times, like a CRC,
 * and costs next to nothing beside the copy. To be streamed, the piece must begin on a line.
 */
INLINE uint32_t copy_piece(uint8_t *to, const uint8_t *from, uint64_t salt, bool streaming) {
    uint64_t sum = 0;
#ifdef __AVX2__
    __m256i sums = _mm256_setzero_si256();
    for (int at = 0; at < PIECE; at += 32) {
        __m256i words = _mm256_loadu_si256((const void *)(from + at));
        streaming ? _mm256_stream_si256((void *)(to + at), words)
                  : _mm256_storeu_si256((void *)(to + at), words);
        words = _mm256_add_epi32(words, _mm256_loadu_si256((const void *)(piece_keys + at / 4)));
        sums = _mm256_add_epi64(sums, _mm256_mul_epu32(words, _mm256_srli_epi64(words, 32)));
    }
    for (int lane = 0; lane < 4; lane++)
        sum += (uint64_t)sums[lane];
#else
    uint32_t words[PIECE / 4];
    memcpy(words, from, PIECE);
    copy_run(to, (uint8_t *)words, PIECE, streaming);
    for (int at = 0; at < PIECE / 4; at += 2)
        sum += (uint64_t)(words[at] + piece_keys[at]) * (words[at + 1] + piece_keys[at + 1]);
#endif
    return (uint32_t)scramble(sum + salt * 0x9E3779B97F4A7C15u);
}

/* The same into a buffer of the caller's, for a piece that may be short. Zeros fill that up. */
INLINE uint32_t take_piece(uint8_t *piece, const uint8_t *from, int64_t size, uint64_t salt) {
    if (size < PIECE) {
        memset(piece + size, 0, PIECE - size);
        from = memcpy(piece, from, size);
    }
    return copy_piece(piece, from, salt, false);
}

/* Covers which entry of which file a piece is of, so that no other one passes for it. */
INLINE uint64_t salt_of(int64_t key, int64_t entry, int64_t row_size) {
    return scramble((uint64_t)key + (uint64_t)entry + ((uint64_t)row_size << 32));
}
