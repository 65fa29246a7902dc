// An alignment is one affine motion from a to b, as a `Model` about pixel (0, 0). Where it is all zeros, whatever is
// done with it is exact.
#pragma once
#include "grid.cuh"

__device__ __forceinline__ float2 motion_at(const Model& alignment, float x, float y) {
    return {alignment.u + alignment.u_x * x + alignment.u_y * y, alignment.v + alignment.v_x * x + alignment.v_y * y};
}

// Returns the area that one pixel of a has in b.
__device__ __forceinline__ float area_of(const Model& alignment) {
    return (1 + alignment.u_x) * (1 + alignment.v_y) - alignment.u_y * alignment.v_x;
}

// Takes a step in b to the same step in the aligned b.
__device__ __forceinline__ float2 aligned_step(const Model& alignment, float u, float v) {
    const float area = area_of(alignment);
    return {((1 + alignment.v_y) * u - alignment.u_y * v) / area, ((1 + alignment.u_x) * v - alignment.v_x * u) / area};
}
