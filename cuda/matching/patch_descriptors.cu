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

// Scales a caller's descriptors to unit length, rounds them, and pads them with zeros. A warp owns a descriptor. One that
// is zero or not finite becomes zero. The squares are float64, so that no float32 overflows or vanishes in them.
extern "C" __global__ void pack_descriptors(const ELEMENT* __restrict__ given, __half* __restrict__ packed, Index count,
                                            int given_depth, int depth) {
    const Index row = thread_index() / 32;
    if (row >= count) return;
    const auto element = [&](int k) {
        return k < given_depth ? double(AccumulatorOf<ELEMENT>(given[row * given_depth + k])) : 0;
    };
    double squares = 0;
    for (int k = threadIdx.x % 32; k < given_depth; k += 32) squares += element(k) * element(k);
    squares = sum_of_all_lanes(squares);
    const bool has_direction = squares > 0 && squares < INFINITY;
    const double scale = 1 / sqrt(squares);
    for (int k = threadIdx.x % 32; k < depth; k += 32)
        packed[row * depth + k] = __float2half(has_direction ? float(element(k) * scale) : 0);
}
