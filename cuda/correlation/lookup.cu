// RAFT's lookup with no stored volume, and the gradients that each pixel of a computes for itself.
#include "levels.cuh"
#include "shared.cuh"
#include "tiles.cuh"

using Result = RESULT;

constexpr int kChannels = LEVELS * kResults;
constexpr int kPitch = kWindow + 1;  // It is odd, so adjacent pixels are in different banks.

__device__ __forceinline__ Position position_of(const Block& block, Pixel pixel, const Coordinate* coords, int level) {
    if (!pixel.is_real) return {};
    return Position(coords + block.place(0, pixel.y, pixel.x, 2), PLANAR ? block.tiling.rows * block.tiling.columns : 1, level);
}

__device__ __forceinline__ Windows windows_of(const Block& block, const Coordinate* coords, int level) {
    Windows windows{kSide, kSide};
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const Position position = position_of(block, block.own(r), coords, level);
        windows.top[r] = position.top, windows.left[r] = position.left, windows.start[r] = block.own(r).slot * kPitch;
    }
    return windows;
}

// Fills shared memory with each pixel's products with its window. The whole block calls it.
__device__ __forceinline__ const Accumulator* window_products(const Block& block, const uint4* packed, const Maps& maps,
                                                              const Coordinate* coords, const Pyramid& pyramid, int level) {
    Accumulator* const products = shared_array<Accumulator>(0);
    const Windows windows = windows_of(block, coords, level);
    for (int i = threadIdx.x; i < kSlots * kPitch * sizeof(Accumulator) / 16; i += kThreads)
        store_shared<1>(shared_memory + i, uint4{});
    __syncthreads();
    int own[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const Pixel pixel = block.own(r);
        own[r] = pixel.is_real ? (pixel.y * maps.columns + pixel.x) * kVectorsInChunk : 0;
    }
    multiply_windows<kTileRows, STEPS>(packed + maps.start(block.image), maps, own, pyramid.levels[level].lattice(), windows,
                                       1, products);
    __syncthreads();
    return products;
}

// Results go dx first, and windows row by row. This is the first of the four products that result k blends.
__device__ __forceinline__ int corner_of(unsigned k) { return k % kTaps * kSide + k / kTaps; }

#if !BACKWARD
// A block computes one level.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
look_up(const uint4* __restrict__ packed, const Coordinate* __restrict__ coords, Result* __restrict__ out,
        Accumulator scale, const Maps maps, const __grid_constant__ Pyramid pyramid,
        const __grid_constant__ Tiling tiling) {
    const Block block(tiling);
    const int level = block.part;
    const Accumulator* const products = window_products(block, packed, maps, coords, pyramid, level);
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
#else
// The gradient of a window's products is kept in `dwindows`, whose axes are the image, the level, the pixel and the window.
__device__ __forceinline__ size_t item_at(const Block& block, int level, int y, int x) {
    return ((size_t(block.image) * LEVELS + level) * block.tiling.rows + y) * block.tiling.columns + x;
}

// The transpose of the blending, for one level. If `keys` is not null, it also gets the cell of each window, among the
// `cells` of all images. An image has `first_cells.at[LEVELS]` of those.
extern "C" __global__ void __launch_bounds__(kThreads)
spread_to_windows(const Result* __restrict__ dy, const Coordinate* __restrict__ coords, Accumulator* __restrict__ dwindows,
                  unsigned* __restrict__ keys, unsigned cells,
                  const __grid_constant__ Values<unsigned, LEVELS + 1> first_cells,
                  const __grid_constant__ Pyramid pyramid, const __grid_constant__ Tiling tiling) {
    const Block block(tiling);
    const int level = block.part;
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
            const auto along = [&](int dy) { return (1 - at.across) * of(i % kSide, dy) + at.across * of(i % kSide - 1, dy); };
            dwindows[item * kWindow + i] = (1 - at.down) * along(i / kSide) + at.down * along(i / kSide - 1);
        }
        if (!keys || threadIdx.x % 8) continue;
        const Level& target = pyramid.levels[level];
        const bool touches = unsigned(at.top + kTaps) < target.rows + kTaps && unsigned(at.left + kTaps) < target.columns + kTaps;
        const unsigned first = block.image * first_cells.at[LEVELS] + first_cells.at[level];
        keys[item] = touches ? first + cell_at(target, at.top, at.left) : cells;
    }
}

// A block computes a slice of the channels of da, over all the levels. `pitch` is for that slice in shared memory.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
source_gradient(const Accumulator* __restrict__ dwindows, const uint4* __restrict__ packed,
                const Coordinate* __restrict__ coords, T* __restrict__ da, Accumulator scale, int pitch, const Maps maps,
                const __grid_constant__ Pyramid pyramid, const __grid_constant__ Tiling tiling) {
    using Sums = FeatureSums<LOADS, true>;
    const Block block(tiling);
    Sums sums(packed + maps.start(block.image), maps, block.part);
    const Pixel own[2] = {block.own(0), block.own(1)};
#pragma unroll 1
    for (int level = 0; level < LEVELS; level++) {
        Windows windows = windows_of(block, coords, level);
        windows.start[0] = 0, windows.start[1] = ((own[1].y - own[0].y) * maps.columns + own[1].x - own[0].x) * kWindow;
        sums.template add_windows<kTileRows>(pyramid.levels[level].lattice(), windows,
                                             dwindows + item_at(block, level, own[0].y, own[0].x) * kWindow);
    }
    T* const values = shared_array<T>(0);
    sums.store(values, {own[0].slot * pitch, own[1].slot * pitch}, scale);
    __syncthreads();
    const int first_channel = block.part * Sums::kSlice;
    block.write(da, maps.channels, first_channel, min(Sums::kSlice, maps.channels - first_channel),
                [&](int slot, int k) { return values[slot * pitch + k]; });
}

// It computes the products again. Then one of a pixel's two threads follows x, and the other y.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
position_gradient(const Result* __restrict__ dy, const uint4* __restrict__ packed, const Coordinate* __restrict__ coords,
                  Coordinate* __restrict__ dcoords, Accumulator scale, const Maps maps,
                  const __grid_constant__ Pyramid pyramid, const __grid_constant__ Tiling tiling) {
    const Block block(tiling);
    const Pixel pixel = block.at(threadIdx.x % kSlots);
    const int axis = threadIdx.x / kSlots, ahead = axis ? kSide : 1, aside = axis ? 1 : kSide;
    Accumulator total = 0;
#pragma unroll 1
    for (int level = 0; level < LEVELS; level++) {
        const Accumulator* const window = window_products(block, packed, maps, coords, pyramid, level) + pixel.slot * kPitch;
        const Position at = position_of(block, pixel, coords, level);
        const Accumulator share = axis ? at.across : at.down;
        const auto rise = [&](int from) { return window[from + ahead] - window[from]; };
        Accumulator sum = 0;
#pragma unroll 4
        for (int k = 0; at.top != kFar && k < kResults; k++)
            sum += Accumulator(dy[block.place(level * kResults + k, pixel.y, pixel.x, kChannels)]) *
                   ((1 - share) * rise(corner_of(k)) + share * rise(corner_of(k) + aside));
        total += sum / (1 << level);
        __syncthreads();
    }
    if (pixel.is_real) dcoords[block.place(axis, pixel.y, pixel.x, 2)] = Coordinate(scale * total);
}
#endif
