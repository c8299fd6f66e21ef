/* Decodes many chunks in one call, and checks their Fletcher-32 checksums. The codecs are others'.
 *
 * A call from Python for each chunk would take as long as a quick codec does over 16 KiB.
 */
#include <stddef.h>

#include "kernels.h"

typedef enum { NO_CODEC, DEFLATE, ZSTD, BLOSC } Codec;
enum { DAMAGED = -1, FAILS_CHECKSUM = -2, BLOSC_HEADER = 16 };

typedef struct {
    int64_t count, codec, checked;
    /* The functions of the codec's library. The last two make and free any context. */
    union {
        int (*deflate)(void *, const void *, size_t, void *, size_t, size_t *);
        size_t (*zstd)(void *, void *, size_t, const void *, size_t);
        int (*blosc)(const void *, void *, size_t, int);
    };
    void *(*create)(void);
    void (*destroy)(void *);
    Ints origin, stored_size, target, size;
} Chunks;

/* The remainder by 65535, which HDF5 gives as 65535 in place of 0, unless the sum is 0. */
INLINE uint64_t fold(uint64_t sum) { return sum ? (sum - 1) % 65535 + 1 : 0; }

/* HDF5 sums big-endian words. Little-endian ones give the same sums, with their bytes swapped. */
static bool passes_fletcher32(const uint8_t *data, int64_t size) {
    enum { LANES = 32, MOST_ROWS = 256 };
    uint64_t first = 0, second = 0;
    int64_t at = 0;
    for (int64_t rows; (rows = least((size - at) / (2 * LANES), MOST_ROWS));) {
        uint32_t firsts[LANES] = {0}, seconds[LANES] = {0};
        second += rows * LANES * first;
        for (; rows; rows--, at += 2 * LANES)
            for (int lane = 0; lane < LANES; lane++) {
                uint16_t word;
                memcpy(&word, data + at + 2 * lane, 2);
                seconds[lane] += firsts[lane] += word;
            }
        for (uint64_t lane = 0; lane < LANES; lane++)
            first += firsts[lane], second += LANES * (uint64_t)seconds[lane] - lane * firsts[lane];
        first = fold(first), second = fold(second);
    }
    for (; at < size; at += 2)
        second += first += data[at] | (at + 1 < size ? data[at + 1] << 8 : 0);
    uint16_t saved[2], found[2] = {fold(first), fold(second)};
    memcpy(saved, data + size, 4);
    /* HDF5 before 1.6.3 left them swapped. */
    return (saved[0] == found[0] && saved[1] == found[1]) ||
           (saved[0] == __builtin_bswap16(found[0]) && saved[1] == __builtin_bswap16(found[1]));
}

/* Returns the bytes that the chunk holds, or a fault. */
static int64_t decode(const Chunks *chunks, void *context, const uint8_t *from, int64_t stored_size,
                      uint8_t *to, int64_t size) {
    if (chunks->checked && (stored_size <= 4 || !passes_fletcher32(from, stored_size -= 4)))
        return FAILS_CHECKSUM;
    if (stored_size == size) /* The index lists no compressed chunk so large. */
        return memcpy(to, from, size), size;
    size_t found = stored_size;
    if (chunks->codec == DEFLATE) {
        if (chunks->deflate(context, from, stored_size, to, size, &found))
            return DAMAGED;
    } else if (chunks->codec == ZSTD) {
        found = chunks->zstd(context, to, size, from, stored_size);
    } else if (chunks->codec == BLOSC) {
        /* Blosc reads as many bytes as its header names, whatever it was given. */
        uint32_t named = 0;
        if (stored_size >= BLOSC_HEADER)
            memcpy(&named, from + BLOSC_HEADER - 4, 4);
        found = named < BLOSC_HEADER || named > stored_size ? -1 : chunks->blosc(from, to, size, 1);
    }
    return (int64_t)found < 0 ? DAMAGED : (int64_t)found;
}

/* At a chunk that does not hold its size, the fault has what `decode` gave, and then that size. */
EXPORT Status decode_chunks(const Chunks *chunks, const uint8_t *source, int64_t source_size,
                            uint8_t *destination, int64_t destination_size, Fault *fault) {
    void *context = chunks->create ? chunks->create() : NULL;
    Status status = chunks->create && !context ? NO_MEMORY : DONE;
    for (int64_t at = 0; at < chunks->count && status == DONE; at++) {
        int64_t origin = int_at(&chunks->origin, at), stored = int_at(&chunks->stored_size, at);
        int64_t target = int_at(&chunks->target, at), size = int_at(&chunks->size, at);
        /* The next chunk arrives from memory while this one is decoded. */
        int64_t next = least(at + 1, chunks->count - 1);
        uintptr_t ahead = (uintptr_t)source + (uintptr_t)int_at(&chunks->origin, next);
        for (int64_t line = 0; line < least(int_at(&chunks->stored_size, next), 2048); line += 64)
            __builtin_prefetch((const void *)(ahead + line));
        if (!within(origin, stored, source_size) || !within(target, size, destination_size))
            status = OUT_OF_BOUNDS;
        else if ((fault->at = decode(chunks, context, source + origin, stored, destination + target,
                                     size)) != size)
            status = OUT_OF_RANGE, memcpy(fault->value, &size, sizeof size);
    }
    if (context)
        chunks->destroy(context);
    return status;
}
