// What the lookup's kernels share that work on tiles of a's pixels.
#pragma once
#include "levels.cuh"
#include "shared.cuh"
#include "tiles.cuh"

using Result = RESULT;

constexpr int kChannels = LEVELS * kResults;
constexpr int kPitch = kWindow + 1;  // It is odd, so adjacent pixels are in different banks.

__device__ __forceinline__ Position position_of(const Block& block, Pixel pixel, const Coordinate* coords, int level) {
    if (!pixel.is_real) return {};
    return Position(coords + block.place(0, pixel.y, pixel.x, 2), PLANAR ? block.tiling.rows * block.tiling.columns : 1,
                    level);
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
template <int Steps>
__device__ __forceinline__ const Accumulator* window_products(const Block& block, const uint4* packed, const Maps& maps,
                                                              const Coordinate* coords, const Pyramid& pyramid,
                                                              int level) {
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
    multiply_windows<kTileRows, Steps>(packed + maps.start(block.image), maps, own, pyramid.levels[level].lattice(),
                                       windows, 1, products);
    __syncthreads();
    return products;
}

// Results go dx first, and windows row by row. This is the first of the four products that result k blends.
__device__ __forceinline__ int corner_of(unsigned k) { return k % kTaps * kSide + k / kTaps; }
