// The lookup's gradient for the windows' products, and from that for a.
#include "lookup.cuh"

// `dwindows` is the gradient of the products. Its axes are the image, the level, the pixel and the window.
__device__ __forceinline__ size_t item_at(const Block& block, int level, int y, int x) {
    return ((size_t(block.image) * LEVELS + level) * block.tiling.rows + y) * block.tiling.columns + x;
}

// The transpose of the blending, for one level. If `keys` is not null, it also gets the cell of each window, among the
// `cells` of all images. An image has `first_cells.at[LEVELS]` of those.
extern "C" __global__ void __launch_bounds__(kThreads)
spread_to_windows(const Result* __restrict__ dy, const Coordinate* __restrict__ coords,
                  Accumulator* __restrict__ dwindows, unsigned* __restrict__ keys, unsigned cells,
                  const __grid_constant__ Values<unsigned, LEVELS + 1> first_cells,
                  const __grid_constant__ Pyramid pyramid, const __grid_constant__ Tiling tiling) {
    const Block block(tiling);
    const int level = block.round;
    Accumulator* const gradients = shared_array<Accumulator>(0);
    block.share_out([&](Pixel pixel, int first, int step) {
        if (!pixel.is_real) return;
        const Result* const from = dy + block.place(level * kResults, pixel.y, pixel.x, kChannels);
        const size_t stride = PLANAR ? tiling.rows * tiling.columns : 1;
#pragma unroll 8
        for (int k = first; k < kResults; k += step) gradients[pixel.slot * kPitch + k] = Accumulator(from[k * stride]);
    });
    __syncthreads();
#pragma unroll 1
    for (int slot = threadIdx.x / 8; slot < kSlots; slot += kThreads / 8) {
        const Pixel pixel = block.at(slot);
        if (!pixel.is_real) continue;
        const Position at = position_of(block, pixel, coords, level);
        const size_t item = item_at(block, level, pixel.y, pixel.x);
        const auto of = [&](unsigned dx, unsigned dy) {
            return dx < kTaps && dy < kTaps ? gradients[slot * kPitch + dx * kTaps + dy] : 0;
        };
        for (unsigned i = threadIdx.x % 8; i < kWindow; i += 8) {
            const auto along = [&](int dy) {
                return (1 - at.across) * of(i % kSide, dy) + at.across * of(i % kSide - 1, dy);
            };
            dwindows[item * kWindow + i] = (1 - at.down) * along(i / kSide) + at.down * along(i / kSide - 1);
        }
        if (!keys || threadIdx.x % 8) continue;
        const Level& target = pyramid.levels[level];
        const bool touches =
            unsigned(at.top + kTaps) < target.rows + kTaps && unsigned(at.left + kTaps) < target.columns + kTaps;
        const unsigned first = block.image * first_cells.at[LEVELS] + first_cells.at[level];
        keys[item] = touches ? first + cell_at(target, at.top, at.left) : cells;
    }
}

// A block computes a slice of the channels of da, over all the levels. `pitch` is for that slice in shared memory.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
source_gradient(const Accumulator* __restrict__ dwindows, const uint4* __restrict__ packed,
                const Coordinate* __restrict__ coords, T* __restrict__ da, Accumulator scale, int pitch,
                const Maps maps, const __grid_constant__ Pyramid pyramid, const __grid_constant__ Tiling tiling) {
    using Sums = FeatureSums<LOADS, true>;
    const Block block(tiling);
    Sums sums(packed + maps.start(block.image), maps, block.part);
    const Pixel own[2] = {block.own(0), block.own(1)};
    const int second_start = ((own[1].y - own[0].y) * maps.columns + own[1].x - own[0].x) * kWindow;
    sums.add_all([&](auto how) {
#pragma unroll 1
        for (int level = 0; level < LEVELS; level++) {
            Windows windows = windows_of(block, coords, level);
            windows.start[0] = 0, windows.start[1] = second_start;
            sums.template add_windows<kTileRows>(how, pyramid.levels[level].lattice(), windows,
                                                 dwindows + item_at(block, level, own[0].y, own[0].x) * kWindow,
                                                 [](int, int) { return true; });
        }
    });
    T* const values = shared_array<T>(0);
    sums.store(values, {own[0].slot * pitch, own[1].slot * pitch}, scale);
    __syncthreads();
    const int first_channel = block.part * Sums::kSlice;
    block.write(da, maps.channels, first_channel, min(Sums::kSlice, maps.channels - first_channel),
                [&](int slot, int k) { return values[slot * pitch + k]; });
}
