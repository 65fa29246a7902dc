// Which pixels are valid, and the results as callers get them. A thread owns one pixel.
//
// That a flow comes back proves little, since both directions often share a mistake. So a pixel also needs evidence:
// that the pixels around it come back closely, that the search matched them as the flow moves them, and that it looks
// like the pixel where it lands.
#include "grid.cuh"

// The signs and the greys are `Pixel`s, so that the pyramid's filter can average them. A flag that is set is kSet.
constexpr int kSet = SET, kNever = 0xffff;

// `signs` are whether the pixel comes back closely, whether it lands inside, whether its seed's match agrees, and its
// difference in colour from where it lands. That is kNever if it cannot be valid. `seeds` are those of `seed_level`.
//
// `greys` are for the forward direction alone: a's, b's after warping, that of b before any alignment, and whether
// the pixel comes back.
extern "C" __global__ void judge_pixels(const Pixel* __restrict__ a, const Pixel* __restrict__ b,
                                        const Pixel* __restrict__ unaligned,
                                        const bool* __restrict__ a_known, const bool* __restrict__ b_known,
                                        const float2* __restrict__ flow, const float4* __restrict__ seeds,
                                        Pixel* __restrict__ signs, Pixel* __restrict__ greys, const Size seed_grid,
                                        int seed_level, const Grid grid) {
    const Point at = grid.thread();
    const Size size = grid.size;
    if (!size.has(at.y, at.x)) return;
    const float2 f = size.own(flow)(at.y, at.x);
    const float2 g = bilinear(at, f.x, f.y, [&](int y, int x) { return size.opposite(flow).clamped(y, x); });
    const float miss = squared_length(f.x + g.x, f.y + g.y);
    const bool inside = size.source(a_known, b_known)(at.y, at.x) && is_set_at(size.target(a_known, b_known), at, f);
    // This is the test of Sundaram, Brox and Keutzer (ECCV 2010).
    const bool returns =
        inside && miss < float(RETURN_SHARE) * (squared_length(f.x, f.y) + squared_length(g.x, g.y)) + float(RETURN);

    const float4 seed = seed_grid.own(seeds)(at.y >> (seed_level + 1), at.x >> (seed_level + 1));
    const float scale = 1.0f / (1 << seed_level);
    const bool agrees = squared_length(seed.x - scale * f.x, seed.y - scale * f.y) < float(AGREES * AGREES);

    const float4 landing = pixel_at(size.target(a, b), at, f.x, f.y);
    const Pixel own = size.source(a, b)(at.y, at.x);
    const int apart =
        (abs(own.x - nearest(landing.x)) + abs(own.y - nearest(landing.y)) + abs(own.z - nearest(landing.z))) / 3;

    size.own(signs)(at.y, at.x) = make_ushort4(kSet * (inside && miss < float(CLOSE * CLOSE)), kSet * inside,
                                               kSet * agrees, returns ? min(apart, kNever - 1) : kNever);
    if (!Size::is_backward())
        size.own(greys)(at.y, at.x) =
            make_ushort4(own.w, nearest(landing.w), size.own(unaligned)(at.y, at.x).w, kSet * returns);
}

// `near` and `wide` are the signs after they have been halved NEAR_LEVEL and WIDE_LEVEL times.
extern "C" __global__ void find_valid(const Pixel* __restrict__ signs, const Pixel* __restrict__ near,
                                      const Pixel* __restrict__ wide, const Noise* __restrict__ noise,
                                      bool* __restrict__ valid, const Grid grid) {
    const Point at = grid.thread();
    if (!grid.size.has(at.y, at.x)) return;
    const auto around = [&](const Pixel* shrunk, int level) {
        const Size size{((grid.size.rows - 1) >> level) + 1, ((grid.size.columns - 1) >> level) + 1};
        const auto place = [&](int n) { return (n + 0.5f) / (1 << level) - 0.5f; };
        return pixel_at(size.own(shrunk), {0, 0}, place(at.x), place(at.y));
    };
    const float4 wider = around(wide, WIDE_LEVEL);
    const float agreeing = around(near, NEAR_LEVEL).z / kSet;
    const int apart = grid.size.own(signs)(at.y, at.x).w;
    const float evidence = float(CLOSE_WORTH) * wider.x / (wider.y + 1) + float(AGREES_WORTH) * agreeing -
                           __logf((apart * (1.0f / kSteps) + 1) / (noise[Size::pair()].levels + float(USUAL)));
    grid.size.own(valid)(at.y, at.x) = apart != kNever && evidence > float(ENOUGH);
}

// With `planar`, a flow is (2, rows, columns).
extern "C" __global__ void write_motion(const float2* __restrict__ flow, const bool* __restrict__ valid,
                                        const float* __restrict__ shares, float* __restrict__ forward,
                                        float* __restrict__ backward, bool* __restrict__ forward_valid,
                                        bool* __restrict__ backward_valid, float* __restrict__ overlaps,
                                        bool* __restrict__ cuts, bool planar, bool detect_cuts, const Grid grid) {
    const Point at = grid.thread();
    const Size size = grid.size;
    if (!size.has(at.y, at.x)) return;
    const float overlap = shares[Size::pair()];
    const bool cut = overlap < float(CUT), cleared = cut && detect_cuts;
    if (at.y == 0 && at.x == 0 && !Size::is_backward()) overlaps[blockIdx.y] = overlap, cuts[blockIdx.y] = cut;

    const float2 f = cleared ? float2{} : size.own(flow)(at.y, at.x);
    const int pixel = at.y * size.columns + at.x, pixels = size.rows * size.columns;
    float* const out = size.plane(Size::is_backward() ? backward : forward, 2 * Size::pair()).data;
    out[planar ? pixel : 2 * pixel] = f.x, out[planar ? pixels + pixel : 2 * pixel + 1] = f.y;
    size.source(forward_valid, backward_valid)(at.y, at.x) = !cleared && size.own(valid)(at.y, at.x);
}
