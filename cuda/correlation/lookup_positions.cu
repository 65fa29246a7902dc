// The lookup's gradient for the coordinates, which needs the products again.
#include "lookup.cuh"

// A block computes one level's share, in `shares`, whose axes are the level and then those of the coordinates. One of a
// pixel's two threads follows x, and the other y.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
position_gradient(const Result* __restrict__ dy, const uint4* __restrict__ packed,
                  const Coordinate* __restrict__ coords, Accumulator* __restrict__ shares, size_t count,
                  Accumulator scale, const Maps maps, const __grid_constant__ Pyramid pyramid,
                  const __grid_constant__ Tiling tiling) {
    const Block block(tiling);
    const int level = block.round;
    const Accumulator* const products = window_products<STEPS>(block, packed, maps, coords, pyramid, level);
    const Pixel pixel = block.at(threadIdx.x % kSlots);
    if (!pixel.is_real) return;
    const Position at = position_of(block, pixel, coords, level);
    const int axis = threadIdx.x / kSlots, ahead = axis ? kSide : 1, aside = axis ? 1 : kSide;
    const Accumulator *const window = products + pixel.slot * kPitch, fraction = axis ? at.across : at.down;
    const auto rise = [&](int from) { return window[from + ahead] - window[from]; };
    dy += block.place(level * kResults, pixel.y, pixel.x, kChannels);
    const size_t stride = PLANAR ? maps.pixels() : 1;
    Accumulator sum = 0;
#pragma unroll(kResults < 100 ? kResults : kTaps)
    for (int k = 0; k < kResults; k++)
        sum +=
            Accumulator(dy[k * stride]) * ((1 - fraction) * rise(corner_of(k)) + fraction * rise(corner_of(k) + aside));
    shares[level * count + block.place(axis, pixel.y, pixel.x, 2)] = at.top == kFar ? 0 : scale * sum / (1 << level);
}

extern "C" __global__ void add_levels(const Accumulator* __restrict__ shares, Coordinate* __restrict__ dcoords,
                                      size_t count) {
    const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= count) return;
    Accumulator sum = 0;
    for (int level = 0; level < LEVELS; level++) sum += shares[level * count + i];
    dcoords[i] = Coordinate(sum);
}
