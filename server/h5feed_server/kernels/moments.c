/* Sums values for their statistics, in one pass and in the same order in every build. */
#include "kernels.h"

/* The rows of a group's table. Each lane's sums are of its values less the first of them. */
enum { SHIFT, COUNT, SUM, SQUARES, LEAST, MOST, ROWS };
enum { AT_ONCE = 8 };

/* Runs of `length` values go to the groups in turn, and a run's values to the lanes in turn. */
typedef struct {
    int64_t wide, groups, length, lanes;
} Runs;

INLINE void add(const void *restrict values, bool wide, int64_t first, int turns, int64_t used,
                double *restrict table, int64_t lanes) {
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int64_t lane = 0; lane < used; lane++) {
        double shift = table[SHIFT * lanes + lane], count = 0, sum = 0, squares = 0;
        double least = table[LEAST * lanes + lane], most = table[MOST * lanes + lane];
#pragma GCC unroll 8
        for (int turn = 0; turn < turns; turn++) {
            int64_t at = first + turn * lanes + lane;
            double value = wide ? ((const double *)values)[at] : ((const float *)values)[at];
            shift = shift == shift ? shift : value;
            double distance = value - shift;
            distance = value == value ? distance : 0;
            count += value == value ? 1.0 : 0.0;
            sum += distance;
            squares += distance * distance;
            least = value < least ? value : least;
            most = value > most ? value : most;
        }
        table[SHIFT * lanes + lane] = shift;
        table[COUNT * lanes + lane] += count;
        table[SUM * lanes + lane] += sum;
        table[SQUARES * lanes + lane] += squares;
        table[LEAST * lanes + lane] = least;
        table[MOST * lanes + lane] = most;
    }
}

INLINE void add_runs(const Runs *runs, const void *values, bool wide, int64_t count,
                     double *tables) {
    int64_t lanes = runs->lanes;
    for (int64_t run = 0; run < count / runs->length; run++) {
        double *table = tables + run % runs->groups * ROWS * lanes;
        int64_t at = run * runs->length, stop = at + runs->length;
        for (; stop - at >= AT_ONCE * lanes; at += AT_ONCE * lanes)
            add(values, wide, at, AT_ONCE, lanes, table, lanes);
        for (; at < stop; at += lanes)
            add(values, wide, at, 1, least(lanes, stop - at), table, lanes);
    }
}

/* The values are aligned floats, or doubles where they are `wide`. Sizes count bytes. */
EXPORT Status add_moments(const Runs *runs, const void *values, int64_t size, double *tables,
                          int64_t room) {
    int64_t cells = room / (ROWS * (int64_t)sizeof(double));
    if (runs->groups < 1 || runs->length < 1 || runs->lanes < 1 ||
        runs->lanes > cells / runs->groups)
        return OUT_OF_BOUNDS;
    if (runs->wide)
        add_runs(runs, values, true, size / (int64_t)sizeof(double), tables);
    else
        add_runs(runs, values, false, size / (int64_t)sizeof(float), tables);
    return DONE;
}
