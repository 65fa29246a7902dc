// Which positions are near enough to a patch to compete for it, when motion is limited.
#pragma once
#include <limits.h>
#include <math.h>

// Rows or columns, with both ends included.
struct Span {
    int first, last;

    __device__ __forceinline__ bool has(int n) const { return first <= n && n <= last; }

    // The least span that covers those of all lanes, and the part that they all share. The whole warp calls these.
    __device__ __forceinline__ Span warp_union() const { return {warp_least(first), -warp_least(-last)}; }
    __device__ __forceinline__ Span warp_intersection() const { return {-warp_least(-first), warp_least(last)}; }

private:
    static __device__ __forceinline__ int warp_least(int n) {
        for (int flip = 16; flip; flip /= 2) n = min(n, __shfl_xor_sync(~0u, n, flip));
        return n;
    }
};

// {kFar, -kFar} is empty, adds nothing to a union, and leaves room for arithmetic.
constexpr int kFar = INT_MAX / 4;

// The disc around one patch's centre.
struct Reach {
    int y, x;
    long long squared_radius;

    // The rows that are in the disc `distance` columns from the centre, and the columns that are in it on `row`.
    __device__ __forceinline__ Span rows(int distance) const { return chord(y, distance); }
    __device__ __forceinline__ Span columns(int row) const { return chord(x, row - y); }

private:
    __device__ __forceinline__ Span chord(int centre, int distance) const {
        const long long spare = squared_radius - (long long)distance * distance;
        if (spare < 0) return {kFar, -kFar};
        const int half = sqrt(double(spare));
        return {centre - half, centre + half};
    }
};
