// What seeds take from the coarser level, and how far their matches are trusted. A thread owns one seed.
#include "leads.cuh"

// The top level's priors are the caller's guess, or else the hints. Its field is the guess, or else no motion.
extern "C" __global__ void start_priors(const Hints hints, const Guess guess, Model* __restrict__ priors,
                                        int2* __restrict__ field, const Grid grid) {
    const Point seed = grid.thread();
    if (!grid.size.has(seed.y, seed.x)) return;
    const int2 prior = guess.at(seed, hints.at(seed));
    grid.size.own(priors)(seed.y, seed.x) = {float(prior.x), float(prior.y)};
    grid.size.own(field)(seed.y, seed.x) = guess.at(seed, {0, 0});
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

// Gives a seed's motion if the other direction comes back to it, and otherwise one that is like no other. It is the
// mean of both directions, since a patch with an edge on one side pushes both the same way.
extern "C" __global__ void check_returns(const float4* __restrict__ seeds, float2* __restrict__ checked,
                                         const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const float4 seed = grid.size.own(seeds)(y, x);
    const float4 back = grid.size.opposite(seeds).clamped(nearest(y + seed.y / 2), nearest(x + seed.x / 2));
    const float allowed = __fadd_rn(RETURN, __fmul_rn(RETURN_SHARE, length(seed.x, seed.y)));
    const bool returns = seed.z > 0 && length(seed.x + back.x, seed.y + back.y) < allowed;
    grid.size.own(checked)(y, x) = returns ? float2{(seed.x - back.x) / 2, (seed.y - back.y) / 2} : float2{INFINITY, 0};
}

// Returns the share of Side x Side seeds, `gap` apart, that move like the middle one, or 0 if they are under `fewest`.
template <int Side>
__device__ __forceinline__ float crowd(Plane<const float2> checked, Point at, int gap, float within, int fewest) {
    const float2 own = checked(at.y, at.x);
    int alike = 0;
#pragma unroll
    for (int n = 0; n < Side * Side; n++) {
        const float2 other = checked.clamped(at.y + gap * (n / Side - Side / 2), at.x + gap * (n % Side - Side / 2));
        alike += squared_length(other.x - own.x, other.y - own.y) < within * within;
    }
    return alike >= fewest ? alike / float(Side * Side) : 0;
}

// A seed counts as far as the checked seeds around it move alike. Its weight takes the place of its confidence. A small
// thing has no wide crowd, so a close one is enough for a match that has merit.
extern "C" __global__ void weigh_seeds(const float4* __restrict__ seeds, const float2* __restrict__ checked,
                                       float4* __restrict__ weighed, const Grid grid) {
    const Point at = grid.thread();
    if (!grid.size.has(at.y, at.x)) return;
    float4 seed = grid.size.own(seeds)(at.y, at.x);
    float share = 0;
    if (const float2 motion = grid.size.own(checked)(at.y, at.x); motion.x != INFINITY) {
        seed.x = motion.x, seed.y = motion.y, share = crowd<7>(grid.size.own(checked), at, 2, ALIKE, CROWD);
        if (!share && seed.w > float(MERIT)) share = crowd<5>(grid.size.own(checked), at, 1, CLOSE_ALIKE, CLOSE_CROWD);
    }
    seed.z = share ? seed.z * __powf(share, CROWD_POWER) : 0;
    grid.size.own(weighed)(at.y, at.x) = seed;
}
