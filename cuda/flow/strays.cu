// Looks for small things that have moved far. Coarse levels lose them, but they leave a bright residual after warping.
#include "patch.cuh"

// Returns the least of the lanes' keys.
__device__ __forceinline__ unsigned least_in_warp(unsigned key) {
    for (int flip = 16; flip; flip /= 2) key = min(key, from_lane(key, flip));
    return key;
}

// A warp owns one tile of 4 x 4 seeds, so `grid` has 32 columns for each. It takes the seed with the brightest
// residual, and tries every motion within 32 pixels of the flow there. Each lane ranks two columns of those by a cross
// of five samples, and only its best gets the whole patch. The result is in half pixels, or NOWHERE.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
find_strays(const Described frames, const float2* __restrict__ flow, const Noise* __restrict__ noise,
            int2* __restrict__ strays, const Grid grid) {
    static_assert(TILE == 8, "a tile has 4 x 4 seeds");
    const Size size = frames.size, seeds = size.halved();
    const int tile_y = grid.thread().y, tile_x = grid.thread().x / 32, lane = threadIdx.x;
    if (tile_y >= grid.size.rows) return;
    int2& stray = Size{grid.size.rows, grid.size.columns / 32}.own(strays)(tile_y, tile_x);
    if (lane == 0) stray = {NOWHERE, 0};

    const int pitch = frames.bordered().columns;
    const auto cross = [&](int n) { return 2 * (((n == 1) - (n == 2)) * pitch + (n == 3) - (n == 4)); };
    const auto seed_of = [&](int n) {
        return Point{min(4 * tile_y + n / 4 % 4, seeds.rows - 1), min(4 * tile_x + n % 4, seeds.columns - 1)};
    };
    const auto flow_at = [&](Point seed) {
        const float2 motion = size.own(flow)(2 * seed.y, 2 * seed.x);
        return int2{nearest(motion.x), nearest(motion.y)};
    };

    Point seed = seed_of(lane);
    int2 known = flow_at(seed);
    unsigned residual = 0;
    if (size.has(2 * seed.y + known.y, 2 * seed.x + known.x))
#pragma unroll
        for (int n = 0; n < 5; n++)
            residual += __vsadu4(frames.in_source(2 * seed.y, 2 * seed.x)[cross(n)].w,
                                 frames.in_target(2 * seed.y + known.y, 2 * seed.x + known.x)[cross(n)].w);
    const unsigned brightest = ~least_in_warp(~(residual << 5 | lane));
    if (brightest >> 5 <= 15 * (BRIGHT + noise[Size::pair()].levels)) return;

    seed = seed_of(brightest % 32), known = flow_at(seed);
    const Patch patch(frames, seed, Model{});
    const int known_cost = patch.cost(known);
    if (known_cost < UNEXPLAINED) return;

    uint4 own[5];
#pragma unroll
    for (int n = 0; n < 5; n++) own[n] = frames.in_source(2 * seed.y, 2 * seed.x)[cross(n)];
    const auto motion_of = [&](unsigned key) {
        return int2{known.x + int(key % 64) - 32, known.y + int(key / 64 % 64) - 32};
    };
    unsigned best = ~0u;  // the cost, and then the place among 64 x 64
#pragma unroll 4
    for (unsigned place = lane; place < 4096; place += 32) {
        const int y = 2 * seed.y + motion_of(place).y, x = 2 * seed.x + motion_of(place).x;
        const uint4* const other = frames.in_target(clamp(y, 0, size.rows - 1), clamp(x, 0, size.columns - 1));
        unsigned cost = 0;
#pragma unroll
        for (int n = 0; n < 5; n++) {
            const uint4 sample = __ldg(other + cross(n));
            cost += sample_cost(own[n], sample) + COLOUR * __vsadu4(own[n].w, sample.w);
        }
        best = min(best, cost << 12 | place);
    }
    best = least_in_warp((patch.cost(motion_of(best)) + (best >> 12)) << 12 | best % 4096);

    // Five lanes take the cost there and a pixel either way, from which the half pixels follow.
    const int2 motion = motion_of(best);
    const int cost = patch.cost({motion.x + (lane == 2) - (lane == 1), motion.y + (lane == 4) - (lane == 3)});
    const auto half_step = [&](int first_lane) {
        const int before = __shfl_sync(~0u, cost, first_lane), after = __shfl_sync(~0u, cost, first_lane + 1);
        return 2 * abs(before - after) <= max(before, after) - cost ? 0 : before > after ? 1 : -1;
    };
    const int2 found{2 * motion.x + half_step(1), 2 * motion.y + half_step(3)};
    if (lane == 0 && 64 * cost < BETTER * known_cost) stray = found;
}
