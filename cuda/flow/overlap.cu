// Which pixels are valid, how much of two frames looks alike after warping, and the results as callers get them.
#include "grid.cuh"

// Returns `read(row, column)` at a motion from a pixel, bilinearly. Outside the image it takes the nearest pixel.
template <class Read>
__device__ __forceinline__ float2 bilinear(Point from, float u, float v, Read read) {
    const float left = floorf(u), top = floorf(v), s = u - left, r = v - top;
    const int y = from.y + int(top), x = from.x + int(left);
    const auto mix = [](float2 p, float2 q, float t) { return float2{p.x + t * (q.x - p.x), p.y + t * (q.y - p.y)}; };
    return mix(mix(read(y, x), read(y, x + 1), s), mix(read(y + 1, x), read(y + 1, x + 1), s), r);
}

// Whether a pixel lands inside the other image and comes back (Sundaram, Brox and Keutzer, ECCV 2010).
__device__ __forceinline__ bool is_valid(Plane<const float2> flow, Plane<const float2> opposite, Point at) {
    const float2 f = flow(at.y, at.x);
    const float2 g = bilinear(at, f.x, f.y, [&](int y, int x) { return opposite.clamped(y, x); });
    const float y = at.y + f.y, x = at.x + f.x;
    const bool inside =
        y >= -float(RIM) && y <= flow.rows - 1 + float(RIM) && x >= -float(RIM) && x <= flow.columns - 1 + float(RIM);
    const float allowed = float(RETURN_SHARE) * (squared_length(f.x, f.y) + squared_length(g.x, g.y)) + float(RETURN);
    return inside && squared_length(f.x + g.x, f.y + g.y) < allowed;
}

// Pixels that look alike and pixels that have texture: first any texture, and then more than a camera's noise.
struct Counts {
    int alike[2], textured[2];
};

// A thread owns one pixel at half size, and gives b's grey level there after warping, and whether it is valid.
extern "C" __global__ void warp_grey(const Pixel* __restrict__ b, const float2* __restrict__ flow,
                                     float2* __restrict__ warped, Counts* __restrict__ counts, const Size full,
                                     const Grid grid) {
    const Point at = grid.thread();
    if (!grid.size.has(at.y, at.x)) return;
    if (at.y == 0 && at.x == 0) counts[blockIdx.y] = {};
    const float2 f = full.own(flow)(2 * at.y, 2 * at.x);
    const auto grey = [&](int y, int x) { return float2{grid.size.own(b).clamped(y, x).w * (1.0f / kSteps), 0}; };
    const bool valid = is_valid(full.own(flow), full.plane(flow, gridDim.y + blockIdx.y), {2 * at.y, 2 * at.x});
    grid.size.own(warped)(at.y, at.x) = {bilinear(at, f.x / 2, f.y / 2, grey).x, float(valid)};
}

// Sums of the products of both frames' gradients, for each axis apart, and the counts of valid pixels and of all.
struct alignas(16) Cell {
    float aa[2], bb[2], ab[2], valid, pixels;
};

// A thread owns one cell of 4 x 4 of those pixels.
extern "C" __global__ void sum_cells(const Pixel* __restrict__ a, const float2* __restrict__ warped,
                                     Cell* __restrict__ cells, const Size half, const Grid grid) {
    const auto [i, j] = grid.thread();
    if (!grid.size.has(i, j)) return;
    float greys[2][6][6], valid[6][6];
#pragma unroll
    for (int n = 0; n < 36; n++) {
        const int y = 4 * i - 1 + n / 6, x = 4 * j - 1 + n % 6;
        const float2 other = half.own(warped).clamped(y, x);
        greys[0][n / 6][n % 6] = half.own(a).clamped(y, x).w * (1.0f / kSteps);
        greys[1][n / 6][n % 6] = other.x, valid[n / 6][n % 6] = other.y;
    }
    Cell cell{};
#pragma unroll
    for (int n = 0; n < 16; n++) {
        const int r = 1 + n / 4, s = 1 + n % 4;
        if (!half.has(4 * i + n / 4, 4 * j + n % 4)) continue;
#pragma unroll
        for (int down = 0; down < 2; down++) {
            const auto sobel = [&](const float (&grey)[6][6]) {
                const auto step = [&](int side) {
                    return down ? grey[r + 1][s + side] - grey[r - 1][s + side]
                                : grey[r + side][s + 1] - grey[r + side][s - 1];
                };
                return (step(-1) + 2 * step(0) + step(1)) / 4;
            };
            const float first = sobel(greys[0]), second = sobel(greys[1]);
            cell.aa[down] += first * first, cell.bb[down] += second * second, cell.ab[down] += first * second;
        }
        cell.valid += valid[r][s], cell.pixels++;
    }
    grid.size.own(cells)(i, j) = cell;
}

// A thread owns one cell, and judges it by a binomial window of 5 x 5. Both axes must have texture and must correlate,
// and no cell of the window may be flat in both frames. So the edges and corners of black bars, which survive a cut,
// count for nothing.
extern "C" __global__ void count_alike(const Cell* __restrict__ cells, Counts* __restrict__ counts, const Grid grid) {
    const auto [i, j] = grid.thread();
    Cell sum{};
    bool near_flat = false;
#pragma unroll
    for (int n = 0; n < 25; n++) {
        constexpr float kTaps[5] = {1, 4, 6, 4, 1};
        const Cell cell = grid.size.own(cells).clamped(i + n / 5 - 2, j + n % 5 - 2);
        const float tap = kTaps[n / 5] * kTaps[n % 5];
        for (int down = 0; down < 2; down++)
            sum.aa[down] += tap * cell.aa[down], sum.bb[down] += tap * cell.bb[down],
                sum.ab[down] += tap * cell.ab[down];
        sum.pixels += tap * cell.pixels;
        near_flat |= cell.aa[0] + cell.bb[0] + cell.aa[1] + cell.bb[1] <= float(FAINT_TEXTURE) * cell.pixels;
    }
    const float texture = fminf(fmaxf(sum.aa[0], sum.bb[0]), fmaxf(sum.aa[1], sum.bb[1])) / sum.pixels;
    const auto correlates = [&](int down) {
        return sum.ab[down] > float(CORRELATION) * sqrtf(sum.aa[down] * sum.bb[down]);
    };
    const Cell own = grid.size.has(i, j) ? grid.size.own(cells)(i, j) : Cell{};
    for (int tier = 0; tier < 2; tier++) {
        const bool textured = !near_flat && texture > float(tier ? STRONG_TEXTURE : FAINT_TEXTURE);
        int both = textured * (int(own.valid) * (correlates(0) && correlates(1)) << 16 | int(own.pixels));
        for (int flip = 16; flip; flip /= 2) both += from_lane(both, flip);
        if (threadIdx.x == 0) {
            atomicAdd(&counts[blockIdx.y].alike[tier], both >> 16);
            atomicAdd(&counts[blockIdx.y].textured[tier], both & 0xffff);
        }
    }
}

// A thread owns one pixel. With `planar`, a flow is (2, rows, columns).
extern "C" __global__ void write_motion(const float2* __restrict__ flow, const Counts* __restrict__ counts,
                                        float* __restrict__ forward, float* __restrict__ backward,
                                        bool* __restrict__ forward_valid, bool* __restrict__ backward_valid,
                                        float* __restrict__ overlaps, bool* __restrict__ cuts, bool planar,
                                        bool detect_cuts, const Grid grid) {
    const Point at = grid.thread();
    const Size size = grid.size;
    if (!size.has(at.y, at.x)) return;
    const Counts count = counts[Size::pair()];
    const auto share = [&](int tier) { return __fdiv_rn(count.alike[tier], max(count.textured[tier], 1)); };
    const float overlap = count.textured[0] ? fmaxf(share(0), share(1)) : 1;
    const bool cut = overlap < float(CUT), cleared = cut && detect_cuts;
    if (at.y == 0 && at.x == 0 && !Size::is_backward()) overlaps[blockIdx.y] = overlap, cuts[blockIdx.y] = cut;

    const float2 f = cleared ? float2{} : size.own(flow)(at.y, at.x);
    const int pixel = at.y * size.columns + at.x, pixels = size.rows * size.columns;
    float* const out = size.plane(Size::is_backward() ? backward : forward, 2 * Size::pair()).data;
    out[planar ? pixel : 2 * pixel] = f.x, out[planar ? pixels + pixel : 2 * pixel + 1] = f.y;
    size.source(forward_valid, backward_valid)(at.y, at.x) =
        !cleared && is_valid(size.own(flow), size.opposite(flow), at);
}
