// The values that level 0 gives its parents: the rectified maximum of each window (correlation.cuh).
#include "correlation.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
correlate_up(const __half* __restrict__ patches, const __half* __restrict__ positions, __half* __restrict__ pooled,
             const __grid_constant__ Level level, const __grid_constant__ Sweep sweep) {
    const Correlator c(sweep, level.lower);
    const int columns = level.lower.columns, size = sweep.rows * sweep.columns;
    const unsigned inside = (within(2 * c.x, columns) ? 0xffffu : 0) | (within(2 * c.x + 1, columns) ? 0xffff0000u : 0);
    const auto first_cell = [&](int y) { return pooled + (long long)c.patch * size + (y * sweep.columns + c.x); };
    c.run(patches, positions, [&](int y, const unsigned* const* rows) {
        __half* cell = first_cell(y);
#pragma unroll 8
        for (int p = 0; p < kPatches; p++, cell = advance(cell, 1, size)) {
            const auto at = [&](int r) { return reinterpret<__half2>(rows[r][p * kPatchWords]); };
            const unsigned pair = reinterpret<unsigned>(__hmax2(__hmax2(at(0), at(1)), at(2))) & inside;
            const unsigned best = max(max(pair, pair << 16), __shfl_up_sync(~0u, pair, 1));
            const __half value = __float2half(rectified_high_half(best));
            if (c.has_cell() && p < c.patches) *cell = value;
        }
    });
    if (LIMITED && c.has_cell())
        for (int y = c.band.first; y <= c.band.last; y++) {
            if (c.cells.has(y)) continue;
            __half* cell = first_cell(y);
            for (int p = 0; p < c.patches; p++, cell = advance(cell, 1, size)) *cell = __float2half(0);
        }
}
