// What the flow's kernels share: how threads map to pixels, and how a batch of images is addressed.
//
// A frame's arrays are (pairs, rows, columns, ...), one for a and one for b. Arrays about motion are
// (2 * pairs, rows, columns, ...): first from each a to its b, and then back. blockIdx.y counts along the first axis.
#pragma once
#include <math.h>

#include "divide.cuh"
#include "elements.cuh"

__device__ __forceinline__ int clamp(int n, int least, int most) { return max(least, min(n, most)); }
__device__ __forceinline__ float clamp(float x, float least, float most) { return fmaxf(least, fminf(x, most)); }
__device__ __forceinline__ int nearest(float x) { return __float2int_rn(x); }

// Each step is rounded as NumPy rounds it, so that a comparison with it comes out the same.
__device__ __forceinline__ float squared_length(float u, float v) {
    return __fadd_rn(__fmul_rn(u, u), __fmul_rn(v, v));
}
__device__ __forceinline__ float length(float u, float v) { return __fsqrt_rn(squared_length(u, v)); }

template <class Element>
struct Plane {
    Element* data;
    int rows, columns;

    __device__ __forceinline__ Element& operator()(int y, int x) const { return data[y * columns + x]; }
    __device__ __forceinline__ Element& clamped(int y, int x) const {
        return (*this)(clamp(y, 0, rows - 1), clamp(x, 0, columns - 1));
    }
};

struct Size {
    int rows, columns;

    __device__ __forceinline__ Size halved() const { return {(rows + 1) / 2, (columns + 1) / 2}; }
    __device__ __forceinline__ bool has(int y, int x) const { return unsigned(y) < rows && unsigned(x) < columns; }

    template <class Element>
    __device__ __forceinline__ Plane<Element> plane(Element* batch, int number) const {
        return {batch + (long long)number * rows * columns, rows, columns};
    }

    // This block's plane of an array, and the plane of the opposite direction.
    template <class Element>
    __device__ __forceinline__ Plane<Element> own(Element* batch) const { return plane(batch, blockIdx.y); }
    template <class Element>
    __device__ __forceinline__ Plane<Element> opposite(Element* batch) const {
        return plane(batch, is_backward() ? pair() : pair() + gridDim.y / 2);
    }

    // The frame that this block's motion starts in, and the one that it ends in.
    template <class Element>
    __device__ __forceinline__ Plane<Element> source(Element* a, Element* b) const {
        return plane(is_backward() ? b : a, pair());
    }
    template <class Element>
    __device__ __forceinline__ Plane<Element> target(Element* a, Element* b) const { return source(b, a); }

    static __device__ __forceinline__ bool is_backward() { return blockIdx.y >= gridDim.y / 2; }
    static __device__ __forceinline__ int pair() { return blockIdx.y - is_backward() * (gridDim.y / 2); }
};

struct Point {
    int y, x;
};

// Returns the bilinear mix of `read(0, 0)` to `read(1, 1)`, at `s` across and `r` down.
template <class Read>
__device__ __forceinline__ float2 mix_corners(float s, float r, Read read) {
    const auto mix = [](float2 p, float2 q, float t) { return float2{p.x + t * (q.x - p.x), p.y + t * (q.y - p.y)}; };
    return mix(mix(read(0, 0), read(0, 1), s), mix(read(1, 0), read(1, 1), s), r);
}

// Returns `read(row, column)` at a motion from a pixel, bilinearly.
template <class Read>
__device__ __forceinline__ float2 bilinear(Point from, float u, float v, Read read) {
    const float left = floorf(u), top = floorf(v);
    const int y = from.y + int(top), x = from.x + int(left);
    return mix_corners(u - left, v - top, [&](int r, int s) { return read(y + r, x + s); });
}

// Whether a motion from a pixel lands inside a mask, and nearest to a pixel that is set. RIM outside counts as inside,
// so that a border that stands still is valid.
__device__ __forceinline__ bool is_set_at(Plane<const bool> mask, Point from, float2 motion) {
    const auto is_inside = [](float at, int side) { return at >= -float(RIM) && at <= float(side - 1 + RIM); };
    return is_inside(from.y + motion.y, mask.rows) && is_inside(from.x + motion.x, mask.columns) &&
           mask.clamped(from.y + nearest(motion.y), from.x + nearest(motion.x));
}

// Returns the nth of any number of places that are spread evenly, and that keep in step with no pattern.
__device__ __forceinline__ Point sampled_place(Size size, unsigned n) {
    const int place = __umulhi(n * unsigned(GOLDEN_STEP), size.rows * size.columns);
    return {place / size.columns, place % size.columns};
}

// Returns the sum of `value` over the Threads of a block. It is added up in a fixed order, so it repeats to the bit.
template <int Threads, class Number>
__device__ __forceinline__ Number sum_in_block(Number value) {
    __shared__ Number of_warp[Threads / 32];
    value = sum_of_all_lanes(value);
    __syncthreads();  // The last sum may still be being read.
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    Number sum = 0;
    for (const Number each : of_warp) sum += each;
    return sum;
}

// Made by pycudaops.flow.grid.launch. blockIdx.x counts the tiles that cover `size`.
struct Grid {
    Size size;
    Divisor tiles_across;

    __device__ __forceinline__ Point corner(int tile_rows, int tile_columns) const {
        const DivMod<unsigned> tile = divmod(blockIdx.x, tiles_across);
        return {int(tile.quotient) * tile_rows, int(tile.remainder) * tile_columns};
    }
    // Where a tile has a thread for each pixel.
    __device__ __forceinline__ Point thread() const {
        const Point first = corner(blockDim.y, blockDim.x);
        return {first.y + int(threadIdx.y), first.x + int(threadIdx.x)};
    }
};

// A pixel is red, green, blue and their mean, each in steps of 1 / kSteps of a level.
using Pixel = ushort4;
constexpr int kSteps = STEPS;

// Returns the mean difference of the colours, in levels.
__device__ __forceinline__ float colour_distance(Pixel a, Pixel b) {
    return (abs(a.x - b.x) + abs(a.y - b.y) + abs(a.z - b.z)) * (1.0f / (3 * kSteps));
}

// Returns all four channels at a motion from a pixel, bilinearly, and still in steps.
__device__ __forceinline__ float4 pixel_at(Plane<const Pixel> pixels, Point from, float u, float v) {
    const auto pair_at = [&](bool is_second) {
        return bilinear(from, u, v, [&](int y, int x) {
            const Pixel pixel = pixels.clamped(y, x);
            return float2{float(is_second ? pixel.z : pixel.x), float(is_second ? pixel.w : pixel.y)};
        });
    };
    const float2 first = pair_at(false), second = pair_at(true);
    return {first.x, first.y, second.x, second.y};
}

// An affine motion about a seed, with its slopes for each pixel, and the weight of the matches behind it. `settled` is
// 1 in a repeating pattern whose least motion has won, and otherwise 0.
struct alignas(16) Model {
    float u, v, u_x, u_y, v_x, v_y, weight, settled;
};

// What the two frames of a pair do not share, on one level of the pyramid. noise.cu measures it.
struct alignas(8) Noise {
    float levels;    // the size of the differences between patches that match
    float distrust;  // 0 where those are small beside the patches' texture, and about 1 where they drown it
};
