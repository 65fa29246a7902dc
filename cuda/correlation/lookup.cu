// RAFT's lookup with no stored volume.
#include "lookup.cuh"

// A block computes one level.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
look_up(const uint4* __restrict__ packed, const Coordinate* __restrict__ coords, Result* __restrict__ out,
        Accumulator scale, const Maps maps, const __grid_constant__ Pyramid pyramid,
        const __grid_constant__ Tiling tiling) {
    const Block block(tiling);
    const int level = block.round;
    const Accumulator* const products = window_products<STEPS>(block, packed, maps, coords, pyramid, level);
    block.share_out([&](Pixel pixel, int first, int step) {
        if (!pixel.is_real) return;
        const Position at = position_of(block, pixel, coords, level);
        const Accumulator* const window = products + pixel.slot * kPitch;
        const auto along = [&](int from) { return (1 - at.across) * window[from] + at.across * window[from + 1]; };
        const Accumulator above = scale * (1 - at.down), below = scale * at.down;
        Result* const to = out + block.place(level * kResults, pixel.y, pixel.x, kChannels);
        if (PLANAR) {  // Down a column, each row of products serves two results.
            const size_t stride = maps.pixels();
            for (int dx = first; dx < kTaps; dx += step) {
                Result* next = to + dx * kTaps * stride;
                Accumulator upper = along(dx);
#pragma unroll(kTaps < 14 ? kTaps : 2)
                for (int dy = 1; dy <= kTaps; dy++, next += stride) {
                    const Accumulator lower = along(dy * kSide + dx);
                    *next = Result(above * upper + below * lower), upper = lower;
                }
            }
        } else {
            for (int k = first; k < kResults; k += step)
                to[k] = Result(above * along(corner_of(k)) + below * along(corner_of(k) + kSide));
        }
    });
}
