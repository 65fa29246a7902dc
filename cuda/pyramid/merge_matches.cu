// Folds the matches of a transformed image into an accumulator. A thread owns one record of the accumulator.
#include <math.h>

#include "index.cuh"

struct Record {
    float points[4], score, code;
};

struct Merge {
    double inverse[2][3];  // from the accumulator's image to the transformed one
    double farthest, step, half_step;
    long long rows, columns;  // of `corres`
    Index offset, count;
    Divisor merged_columns;
};

// Products are rounded before they are added, as NumPy's are, so that both agree at every boundary.
__device__ __forceinline__ double dot(double a, double x, double b, double y) {
    return __dmul_rn(a, x) + __dmul_rn(b, y);
}

// The row or column of `corres` in the middle of the block of candidates.
__device__ __forceinline__ long long middle(const double* map, double x, double y, long long side) {
    return (long long)fmin(fmax(0.5001 + (dot(map[0], x, map[1], y) + map[2]) / 4, -2.0), side + 1.0);
}

extern "C" __global__ void merge_matches(const Record* __restrict__ corres, Record* __restrict__ merged,
                                         const Merge merge) {
    const Index cell = thread_index();
    if (cell >= merge.count) return;
    Index row = cell;
    const double x = divmod_in_place(row, merge.merged_columns) * merge.step + merge.half_step;
    const double y = row * merge.step + merge.half_step;
    const long long top = middle(merge.inverse[1], x, y, merge.rows) - 1;
    const long long left = middle(merge.inverse[0], x, y, merge.columns) - 1;

    double d2[9], nearest = merge.farthest;
    float scores[9];
#pragma unroll
    for (int n = 0; n < 9; n++) {
        const long long r = top + n / 3, s = left + n % 3;
        d2[n] = scores[n] = NAN;
        if (r < 0 || r >= merge.rows || s < 0 || s >= merge.columns) continue;
        const Record& candidate = corres[r * merge.columns + s];
        const double dx = candidate.points[merge.offset] - x, dy = candidate.points[merge.offset + 1] - y;
        d2[n] = dot(dx, dx, dy, dy), scores[n] = candidate.score, nearest = fmin(nearest, d2[n]);
    }
    float best = merged[cell].score;
    int winner = -1;
#pragma unroll
    for (int n = 0; n < 9; n++)
        if (d2[n] <= 4 * nearest && scores[n] > best) best = scores[n], winner = n;
    if (winner >= 0) merged[cell] = corres[(top + winner / 3) * merge.columns + left + winner % 3];
}
