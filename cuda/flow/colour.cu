// Draws flow in Middlebury's colours. A thread owns one pixel.
#include "grid.cuh"

// `wheel` has the colours of DIRECTIONS + 1 directions with v >= 0, and then of as many with v < 0. They are evenly
// spaced in u / (|u| + |v|), which is rounded here as NumPy rounds it. An arctangent would not be.
extern "C" __global__ void colour_flow(const float* __restrict__ flow, const unsigned char* __restrict__ wheel,
                                       unsigned char* __restrict__ picture, float scale, long long pixels) {
    const long long pixel = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= pixels) return;
    const float u = flow[2 * pixel], v = flow[2 * pixel + 1], sum = fabsf(u) + fabsf(v);
    const bool is_known = sum <= UNKNOWN_ABOVE;
    const float across = is_known && sum > 0 ? __fdiv_rn(u, sum) : 0.0f;
    const int direction = nearest(across * (DIRECTIONS / 2)) + DIRECTIONS / 2 + (v < 0) * (DIRECTIONS + 1);
    const float strength = __fdiv_rn(length(u, v), scale);
    for (int channel = 0; channel < 3; channel++) {
        const float full = wheel[3 * direction + channel];
        const float level = strength <= 1 ? 255 - __fmul_rn(strength, 255 - full) : full * float(DIMMED);
        picture[3 * pixel + channel] = is_known ? int(level) : 0;
    }
}
