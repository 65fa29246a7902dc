// Descriptors in the form that correlation.cuh takes: rows of float16.
#include <math.h>

#include "elements.cuh"
#include "index.cuh"

// Cuts (rows, columns, 8) pixel descriptors into patches of 4 x 4, `stride` apart, from `pad` outside the image. A
// thread owns one pixel of one patch. A patch is 16 pixels of 8 channels, and then 16 of the constant channel.
extern "C" __global__ void cut_patches(const float* __restrict__ pixels, __half* __restrict__ patches, int rows,
                                       int columns, int stride, int pad, float constant, Index count,
                                       const Divisor across) {
    const Index patch = thread_index() / 16;
    const int pixel = threadIdx.x % 16;
    Index row = patch;
    const int x = divmod_in_place(row, across) * stride - pad + pixel % 4, y = row * stride - pad + pixel / 4;
    const bool inside = patch < count && y >= 0 && y < rows && x >= 0 && x < columns;

    float values[9], squares = 0;
#pragma unroll
    for (int k = 0; k < 9; k++) {
        values[k] = !inside ? 0 : k < 8 ? pixels[((long long)y * columns + x) * 8 + k] : constant;
        squares += values[k] * values[k];
    }
    for (int flip = 8; flip; flip /= 2) squares += from_lane(squares, flip);
    if (patch >= count) return;
    const float scale = 1 / sqrtf(squares);
#pragma unroll
    for (int k = 0; k < 9; k++) values[k] *= scale;
    store_global<8>(patches + patch * DEPTH + 8 * pixel, round_to<__half, 8>(values));
    patches[patch * DEPTH + 128 + pixel] = __float2half(values[8]);
}

// Rounds a caller's descriptors, and pads them with zeros. A thread owns one element of the result.
extern "C" __global__ void pack_descriptors(const ELEMENT* __restrict__ given, __half* __restrict__ packed, Index count,
                                            Index given_depth, const Divisor depth) {
    Index row = thread_index();
    if (row >= count) return;
    const Index k = divmod_in_place(row, depth);
    packed[thread_index()] = __float2half(k < given_depth ? float(given[row * given_depth + k]) : 0);
}
