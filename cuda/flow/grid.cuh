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

// An affine motion about a seed, with its slopes for each pixel, and the weight of the matches behind it.
struct alignas(16) Model {
    float u, v, u_x, u_y, v_x, v_y, weight, unused;
};
