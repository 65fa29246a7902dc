// What seeds take from the coarser level, and how far their matches are trusted. A thread owns one seed.
#include "grid.cuh"

// The top level starts from the hints that beat standing still.
extern "C" __global__ void start_priors(const int4* __restrict__ hints, Model* __restrict__ priors,
                                        int2* __restrict__ field, const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const int4 hint = grid.size.own(hints)(y, x);
    grid.size.own(priors)(y, x) = {hint.w * hint.x / 16.0f, hint.w * hint.y / 16.0f};
    grid.size.own(field)(y, x) = {};
}

// The coarser level's pixels are this level's seeds.
extern "C" __global__ void inherit_priors(const float2* __restrict__ coarse_flow, const Model* __restrict__ coarse_fits,
                                          const float4* __restrict__ coarse_seeds, Model* __restrict__ priors,
                                          int2* __restrict__ field, const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const float2 flow = grid.size.own(coarse_flow)(y, x);
    const float4 seed = grid.size.halved().own(coarse_seeds)(y / 2, x / 2);
    Model prior = grid.size.halved().own(coarse_fits)(y / 2, x / 2);
    prior.u = 2 * flow.x, prior.v = 2 * flow.y;
    grid.size.own(priors)(y, x) = prior;
    grid.size.own(field)(y, x) = {nearest(2 * seed.x), nearest(2 * seed.y)};
}

// Gives a seed's motion if the other direction comes back to it, and otherwise one that is like no other.
extern "C" __global__ void check_returns(const float4* __restrict__ seeds, float2* __restrict__ checked,
                                         const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const float4 seed = grid.size.own(seeds)(y, x);
    const float4 back = grid.size.opposite(seeds).clamped(nearest(y + seed.y / 2), nearest(x + seed.x / 2));
    const float allowed = __fadd_rn(RETURN, __fmul_rn(RETURN_SHARE, length(seed.x, seed.y)));
    const bool returns = seed.z > 0 && length(seed.x + back.x, seed.y + back.y) < allowed;
    grid.size.own(checked)(y, x) = returns ? float2{seed.x, seed.y} : float2{INFINITY, 0};
}

// A seed counts as far as the checked seeds around it move alike. Its weight takes the place of its confidence.
extern "C" __global__ void weigh_seeds(const float4* __restrict__ seeds, const float2* __restrict__ checked,
                                       float4* __restrict__ weighed, const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    float4 seed = grid.size.own(seeds)(y, x);
    int alike = 0;
    if (grid.size.own(checked)(y, x).x != INFINITY)
#pragma unroll
        for (int n = 0; n < 49; n++) {
            const float2 other = grid.size.own(checked).clamped(y + 2 * (n / 7 - 3), x + 2 * (n % 7 - 3));
            alike += squared_length(other.x - seed.x, other.y - seed.y) < ALIKE * ALIKE;
        }
    seed.z = alike >= CROWD ? seed.z * __powf(alike / 49.0f, CROWD_POWER) : 0;
    grid.size.own(weighed)(y, x) = seed;
}
