// Aggregate without pooling, and with BACKWARD its gradient, for maps whose rows do not fit in a block.
// The matcher's source maps may also be a row or a column larger than the results.
//
// A block owns one flat stretch of one result map, and adds four shifted stretches of source maps. Blocks that start
// together take the same stretch of neighbouring patches, so three of the four reads of each source hit the cache.
#include "averaging.cuh"

struct Stretches {
    Index count;  // over all maps
    Divisor patch_columns, patch_rows, columns;
};

__device__ __forceinline__ Cell relative(const Level& level, const Cell& of, int c) {
    return BACKWARD ? level.parent(of, c) : level.child(of, c);
}

// `factors` are by mask, and with BACKWARD first by parent.
__device__ __forceinline__ Accumulator at_edge(const T* in, const Averaging& averaging, const Accumulator* factors,
                                               const Cell& cell) {
    const Level& level = averaging.level;
    const Volume& source = BACKWARD ? level.upper : level.lower;
    const auto mask = [&](const Cell& upper) { return row_mask(level, upper.y) & column_mask(level, upper.x); };
    Accumulator sum = 0;
#pragma unroll
    for (int c = 0; c < 4; c++) {
        const Cell other = relative(level, cell, c);
        const Accumulator value = reinterpret<T>(load_input<1>(in + source.offset(other), source.has(other)));
        sum += BACKWARD ? scaled(value, factors[16 * c + mask(other)]) : averaging.weight(other) * value;
    }
    return BACKWARD ? averaging.weight(cell) * sum : scaled(sum, factors[mask(cell)]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
aggregate_shifted(const T* __restrict__ in, const float* __restrict__ weights, T* __restrict__ out, Blend<T> blend,
                  Accumulator norm, const __grid_constant__ Level level, const Stretches stretches) {
    __shared__ Accumulator factors[4 * 16];
    const Volume source = BACKWARD ? level.upper : level.lower, result = BACKWARD ? level.lower : level.upper;
    const Averaging averaging{level, weights, norm};
    const Offset columns = result.columns, size = result.rows * columns;
    const auto write = [&](T* to, Accumulator sum) {
        if (POWER != 0) sum = rectify(sum);
        blend.write(to, sum);
    };

    for (Index stretch = blockIdx.x; stretch < stretches.count; stretch += gridDim.x) {
        Index rest = stretch;
        const Offset j = divmod_in_place(rest, stretches.patch_columns);
        const Offset i = divmod_in_place(rest, stretches.patch_rows);
        const Cell patch{i, j, 0, 0};
        __syncthreads();
        if (const int n = threadIdx.x; n < (BACKWARD ? 64 : 16))
            factors[n] = averaging.factor(BACKWARD ? level.parent(patch, n / 16) : patch, n % 16);
        __syncthreads();

        // Two cells in from the edges, every cell has the same factors.
        const Accumulator outer = BACKWARD ? averaging.weight(patch) : factors[15];
        Accumulator inner[4];
        bool wanted[4];
#pragma unroll
        for (int c = 0; c < 4; c++) {
            inner[c] = BACKWARD ? factors[16 * c + 15] : averaging.weight(level.child(patch, c));
            wanted[c] = source.has_patch(relative(level, patch, c)) && (!BACKWARD || inner[c] != 0);
        }

        Offset first = rest * (THREADS * ITEMS * ROUNDS) + threadIdx.x;
#pragma unroll 1
        for (int round = 0; round < ROUNDS && first < size; round++, first += THREADS * ITEMS) {
            T* const to = out + result.map(patch) + first;
            const bool inside = source.columns == columns && first >= 2 * columns &&
                                first + THREADS * (ITEMS - 1) < size - 2 * columns;
            unsigned edges = inside ? 0 : (1 << ITEMS) - 1;
            if (inside) {
                Bits<T, 1> values[4][ITEMS];
#pragma unroll
                for (int c = 0; c < 4; c++) {
                    const T* const from = in + source.offset(relative(level, patch, c)) + first;
#pragma unroll
                    for (int k = 0; k < ITEMS; k++) values[c][k] = load_input<1>(from + k * THREADS, wanted[c]);
                }
#pragma unroll
                for (int k = 0; k < ITEMS; k++) {
                    Accumulator sum = 0;
#pragma unroll
                    for (int c = 0; c < 4; c++) sum += inner[c] * Accumulator(reinterpret<T>(values[c][k]));
                    sum = BACKWARD ? outer * sum : scaled(sum, outer);
                    if (divmod(Index(first + k * THREADS + 2), stretches.columns).remainder < 4) edges |= 1 << k;
                    else write(to + k * THREADS, sum);
                }
            }
            for (; edges; edges &= edges - 1) {
                const int offset = (__ffs(edges) - 1) * THREADS;
                Index y = first + offset;
                const Offset x = divmod_in_place(y, stretches.columns);
                if (first + offset >= size) break;
                write(to + offset, at_edge(in, averaging, factors, {i, j, Offset(y), x}));
            }
        }
    }
}
