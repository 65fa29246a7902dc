// The four pixels around each pixel plus its flow, which warping reads and splatting adds to.
//
// A pixel's channels are shared out among `lanes` adjacent threads. In NCHW, and for a few channels, that is one
// thread, and the warp runs along a row. Otherwise it is as many as keep the warp's accesses adjacent.
#pragma once
#include <math.h>

#include "elements.cuh"
#include "index.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;
using FlowElement = FLOW_ELEMENT;
using Shift = AccumulatorOf<FlowElement>;  // A 16-bit flow is widened before its fraction is taken.
using Widest = decltype(Accumulator() + Shift());
#if WIDEST_SHARES
using Share = Widest;  // A float64 flow gets a gradient that is as exact, whatever the type of the images.
#else
using Share = Accumulator;
#endif
constexpr int kBatch = BATCH;

// Asking for more blocks than a multiprocessor holds is a warning.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int kBlocks = BLOCKS;
#else
constexpr int kBlocks = BLOCKS < 4 ? BLOCKS : 4;
#endif

struct Images {
    int rows, columns, channels;
    int channels_each;  // for a block
    Divisor lanes, tiles_across, tiles_down, channel_parts;

    // Strides are in elements. FEW_CHANNELS is their number in NHWC if one thread has them all, and otherwise 0.
    __device__ __forceinline__ Offset pixels() const { return Offset(rows) * columns; }
    __device__ __forceinline__ int pixel_stride() const { return PLANAR ? 1 : FEW_CHANNELS ? FEW_CHANNELS : channels; }
    __device__ __forceinline__ Offset channel_stride() const { return PLANAR ? pixels() : 1; }
    __device__ __forceinline__ int sharers() const { return PLANAR || FEW_CHANNELS ? 1 : lanes.value; }
};

// Where a thread works.
struct Place {
    long long image;
    int y, x, lane = 0, first_channel = 0;

    __device__ __forceinline__ Place(long long image, int y, int x) : image(image), y(y), x(x) {}
    __device__ __forceinline__ explicit Place(const Images& images) {
        unsigned block = blockIdx.x;
        Index across = Index(divmod_in_place(block, images.tiles_across)) * blockDim.x + threadIdx.x;
        y = divmod_in_place(block, images.tiles_down) * blockDim.y + threadIdx.y;
        if (PLANAR) first_channel = divmod_in_place(block, images.channel_parts) * images.channels_each;
        if (!PLANAR && !FEW_CHANNELS) lane = divmod_in_place(across, images.lanes);
        x = across, image = block;
    }

    // The offsets of this thread's image, and of the u and v of a pixel of it.
    __device__ __forceinline__ long long start(const Images& images) const {
        return image * images.channels * images.pixels();
    }
    __device__ __forceinline__ long long flow(const Images& images, Offset pixel, int axis) const {
        return image * 2 * images.pixels() + (PLANAR ? axis * images.pixels() + pixel : 2 * pixel + axis);
    }
};

// Along one axis: the first of two pixels, the second one's share, and whether that share follows the flow.
struct Step {
    int first;
    Share share;
    bool moves;

    // The fraction comes from the flow alone, so it is as exact in a large image as in a small one.
    __device__ __forceinline__ Step(int start, Shift flow, int count) {
        const Shift kept = fmin(fmax(flow, -Shift(LARGEST_FLOW)), Shift(LARGEST_FLOW));  // NaN becomes the least.
        const Shift whole = floor(kept);
        first = start + int(whole), share = Widest(kept) - whole, moves = true;
        // The nearest pixel comes first and has the whole share. A tie goes to the even one, as in `grid_sample`.
        if (NEAREST) first += share > Share(0.5) || (share == Share(0.5) && first % 2), share = 0, moves = false;
        if (REPLICATE && (first < 0 || (first == 0 && share == 0))) first = 0, share = 0, moves = false;
        if (REPLICATE && first >= count - 1) first = count - 1, share = 0, moves = false;
    }
};

// The four pixels around a point. Tap n is below if n & 2, and to the right if n & 1.
struct Taps {
    const Images& images;
    Step down, across;

    __device__ __forceinline__ bool inside(int n) const {
        return unsigned(down.first + n / 2) < images.rows && unsigned(across.first + n % 2) < images.columns;
    }
    __device__ __forceinline__ Accumulator weight(int n) const {
        return (n / 2 ? down.share : 1 - down.share) * (n % 2 ? across.share : 1 - across.share);
    }
    // These mean nothing, and may have wrapped round, unless the tap is inside.
    __device__ __forceinline__ Index pixel(int n) const {
        return Index(down.first + n / 2) * images.columns + across.first + n % 2;
    }
    __device__ __forceinline__ Offset offset(int n) const { return pixel(n) * images.pixel_stride(); }
};

__device__ __forceinline__ Taps taps_of(const Images& images, const Place& at, const FlowElement* flow, Offset pixel) {
    return {images, Step(at.y, flow[at.flow(images, pixel, 1)], images.rows),
            Step(at.x, flow[at.flow(images, pixel, 0)], images.columns)};
}

// What a weighted splat divides each pixel by. Where nothing lands and eps is 0, the pixel stays 0.
__device__ __forceinline__ Accumulator denominator(Accumulator total, Accumulator eps) {
    return total + eps == 0 ? 1 : total + eps;
}
