// A frame's pyramid, and the 16 bytes that describe each of its pixels. A thread owns one pixel of the result.
#include "grid.cuh"

// The same whole taps on both axes. The sum of all their products is 1 << shift.
struct Filter {
    int taps[5], count, stride, shift;
};

extern "C" __global__ void filter_pixels(const Pixel* __restrict__ in, Pixel* __restrict__ out, const Size size,
                                         const Filter filter, const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const int top = filter.stride * y - (filter.count - 1) / 2, left = filter.stride * x - (filter.count - 1) / 2;
    const unsigned half = 1 << (filter.shift - 1);
    uint4 sum{half, half, half, half};
#pragma unroll
    for (int r = 0; r < 5; r++)
#pragma unroll
        for (int s = 0; s < 5; s++) {
            if (r >= filter.count || s >= filter.count) continue;
            const Pixel pixel = size.own(in).clamped(top + r, left + s);
            const unsigned tap = filter.taps[r] * filter.taps[s];
            sum.x += tap * pixel.x, sum.y += tap * pixel.y, sum.z += tap * pixel.z, sum.w += tap * pixel.w;
        }
    const int shift = filter.shift;
    grid.size.own(out)(y, x) = make_ushort4(sum.x >> shift, sum.y >> shift, sum.z >> shift, sum.w >> shift);
}

// The result has a border of BORDER pixels that repeat the nearest one, so the search needs no clamping. Its words are
// a census of the 5 x 5 window, eight orientations of a byte each, and the colour.
extern "C" __global__ void describe_for_search(const Pixel* __restrict__ in, uint4* __restrict__ out, const Size size,
                                               const Grid grid) {
    const Point here = grid.thread();
    if (!grid.size.has(here.y, here.x)) return;
    const int y = clamp(here.y - BORDER, 0, size.rows - 1), x = clamp(here.x - BORDER, 0, size.columns - 1);
    int grey[5][5];
#pragma unroll
    for (int n = 0; n < 25; n++) grey[n / 5][n % 5] = size.own(in).clamped(y + n / 5 - 2, x + n % 5 - 2).w;

    unsigned census = 0;
#pragma unroll
    for (int n = 0; n < 25; n++)
        if (n != 12) census = census << 1 | (grey[n / 5][n % 5] > grey[2][2]);

    int rising[4] = {}, either[4] = {};
#pragma unroll
    for (int n = 0; n < 9; n++) {
        const int r = 1 + n / 3, s = 1 + n % 3, tap = (r == 2 ? CENTRE_TAP : 1) * (s == 2 ? CENTRE_TAP : 1);
        const int gx = grey[r][s + 1] - grey[r][s - 1], gy = grey[r + 1][s] - grey[r - 1][s];
        const int along[4] = {gx, gx + gy, gy, gy - gx};
#pragma unroll
        for (int c = 0; c < 4; c++) rising[c] += tap * max(along[c], 0), either[c] += tap * along[c];
    }
    float oriented[8], squares = FLAT_SQUARED;
#pragma unroll
    for (int c = 0; c < 8; c++) {
        oriented[c] = __fmul_rn(rising[c % 4] - (c < 4 ? 0 : either[c % 4]), c % 2 ? float(DIAGONAL) : 1.0f);
        squares = __fadd_rn(squares, __fmul_rn(oriented[c], oriented[c]));
    }
    const float scale = __fdiv_rn(255, __fsqrt_rn(squares));
    unsigned bytes[2] = {};
#pragma unroll
    for (int c = 0; c < 8; c++) bytes[c / 4] |= unsigned(nearest(oriented[c] * scale)) << 8 * (c % 4);

    const Pixel pixel = size.own(in)(y, x);
    const auto level = [](int steps) { return unsigned(min((steps + kSteps / 2) / kSteps, 255)); };
    const unsigned colour = level(pixel.x) | level(pixel.y) << 8 | level(pixel.z) << 16;
    grid.size.own(out)(here.y, here.x) = {census, bytes[0], bytes[1], colour};
}
