/* The Feistel network of `h5feed_protocol.permutation`, which has its reasons, bit for bit. */
#include "kernels.h"

enum { ROUNDS = 6, STEP = 512 };

typedef struct {
    int64_t size, bits, rows, keys[ROUNDS];
} Network;

INLINE uint32_t noise_of(uint32_t value, uint32_t key) {
    value = (value + key) * 0x7FEB352Du;
    return (value ^ value >> 15) * 0x846CA68Bu;
}

INLINE void feistel(const Network *network, const int64_t *from, int64_t *to, int64_t count) {
    int32_t bits = (int32_t)network->bits, rows = (int32_t)network->rows;
    uint32_t row[STEP], column[STEP];
    double inverse = 1.0 / rows;
    for (int64_t at = 0; at < count; at++) {
        row[at] = (uint32_t)(from[at] >> bits);
        column[at] = (uint32_t)from[at] & ((1u << bits) - 1);
    }
    for (int turn = 0; turn < ROUNDS; turn += 2) {
        uint32_t first = (uint32_t)network->keys[turn], second = (uint32_t)network->keys[turn + 1];
        for (int64_t at = 0; at < count; at++) {
            column[at] ^= noise_of(row[at], first) >> (32 - bits);
            /* Division does not vectorise. This quotient errs only for a multiple: one too low. */
            int32_t noise = (int32_t)(noise_of(column[at], second) >> 1);
            row[at] += (uint32_t)(noise - (int32_t)(noise * inverse) * rows);
            row[at] -= row[at] >= (uint32_t)rows ? (uint32_t)rows : 0;
        }
    }
    for (int64_t at = 0; at < count; at++)
        to[at] = (int64_t)row[at] << bits | column[at];
}

EXPORT Status permute(const Network *network, const int64_t *positions, int64_t *results,
                      int64_t count) {
    if (network->size >= 1ll << 60) /* The rows would not fit the arithmetic above. */
        return OUT_OF_BOUNDS;
    for (int64_t done = 0; done < count; done += STEP) {
        int64_t step = least(STEP, count - done), outside = 0;
        for (int64_t at = done; at < done + step; at++)
            outside |= (uint64_t)positions[at] >= (uint64_t)network->size;
        if (outside)
            return OUT_OF_BOUNDS;
        feistel(network, positions + done, results + done, step);
        for (int64_t *result = results + done; result < results + done + step; result++)
            while (*result >= network->size)
                feistel(network, result, result, 1);
    }
    return DONE;
}
