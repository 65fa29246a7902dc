// PatchMatch. A thread owns one seed, and keeps its patch in registers.
#include "leads.cuh"
#include "patch.cuh"

// What strays.cu has found on the coarser level: a motion in this level's pixels for each of its tiles, or NOWHERE.
struct Strays {
    const int2* motions;
    Size size;

    // Returns that of one of the four tiles that are nearest to a seed, or else `otherwise`.
    __device__ __forceinline__ int2 near(Point seed, int corner, int2 otherwise) const {
        if (!motions) return otherwise;
        const auto tile = [](int n, int side) { return (n + TILE / 2) / TILE - side; };
        const int2 motion = size.own(motions).clamped(tile(seed.y, corner / 2), tile(seed.x, corner % 2));
        return motion.x == NOWHERE ? otherwise : motion;
    }
};

__device__ __forceinline__ unsigned hash(unsigned n) {
    n = (n ^ n >> 16) * 0x7feb352d;
    n = (n ^ n >> 15) * 0x846ca68b;
    return n ^ n >> 16;
}

// Round 0 tries the prior, the hint, the guess and four strays. The others try the four neighbours `jump` seeds away,
// and two random steps. A settled seed is in a repeating pattern, so it stays within a pixel of its prior.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
search_round(const Described frames, const Model* __restrict__ priors, const Hints hints, const Guess guess,
             const Strays strays, const int2* __restrict__ in, int2* __restrict__ out, int round, int jump,
             bool pulls_to_prior, const Grid grid) {
    const Point seed = grid.thread();
    if (!grid.size.has(seed.y, seed.x)) return;
    const Model prior = grid.size.own(priors)(seed.y, seed.x);
    const int2 expected{nearest(prior.u), nearest(prior.v)};
    const Patch patch(frames, seed, prior);

    const auto candidate = [&](int number, int2 best) -> int2 {
        if (number == 0) return best;
        if (round == 0) {
            if (number == 1) return expected;
            if (number == 2) return hints.at(seed);
            return number == 3 ? guess.at(seed, best) : strays.near(seed, number - 4, best);
        }
        if (number <= 4) {
            const int dx = jump * ((number == 1) - (number == 2)), dy = jump * ((number == 3) - (number == 4));
            const int2 other = grid.size.own(in).clamped(seed.y + dy, seed.x + dx);
            return {other.x - nearest(2 * (prior.u_x * dx + prior.u_y * dy)),
                    other.y - nearest(2 * (prior.v_x * dx + prior.v_y * dy))};
        }
        const unsigned bits = hash((seed.y * 8191u + seed.x) * 131 + 8 * round + number);
        const int radius = number == 5 ? RADIUS : 1;
        const auto step = [&](unsigned share) { return int(share * (2 * radius + 1) >> 16) - radius; };
        return {best.x + step(bits & 0xffff), best.y + step(bits >> 16)};
    };

    int2 best = grid.size.own(in)(seed.y, seed.x);
    int least = 1 << 30;
#pragma unroll 1
    for (int number = 0; number < (round ? 7 : 8); number++) {
        const int2 motion = candidate(number, best);
        if (number && motion.x == best.x && motion.y == best.y) continue;
        if (prior.settled && max(abs(motion.x - expected.x), abs(motion.y - expected.y)) > 1) continue;
        const int from_prior = abs(16 * motion.x - nearest(16 * prior.u)) + abs(16 * motion.y - nearest(16 * prior.v));
        const int energy = patch.cost(motion) + pulls_to_prior * min(from_prior, PRIOR_PULL);
        if (energy < least) least = energy, best = motion;
    }
    grid.size.own(out)(seed.y, seed.x) = best;
}

// Gives u, v, a confidence and a merit. The fraction, in 64ths, and the confidence come from the costs of the 3 x 3
// motions around the match. The merit is 1 if the prior bears the match out, and otherwise by how much it fits better.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
polish_seeds(const Described frames, const Model* __restrict__ priors, const int2* __restrict__ field,
             float4* __restrict__ seeds, const Grid grid) {
    const Point seed = grid.thread();
    if (!grid.size.has(seed.y, seed.x)) return;
    const Model prior = grid.size.own(priors)(seed.y, seed.x);
    const Patch patch(frames, seed, prior);
    const int2 motion = grid.size.own(field)(seed.y, seed.x);
    __shared__ int of_thread[THREADS][9];  // Registers cannot be indexed in a loop, and the patch leaves none free.
    int* const costs = of_thread[threadIdx.y * 32 + threadIdx.x];
#pragma unroll 1
    for (int n = 0; n < 9; n++) costs[n] = patch.cost({motion.x + n % 3 - 1, motion.y + n / 3 - 1});

    const int2 expected{nearest(prior.u), nearest(prior.v)};
    const bool leaves = max(abs(motion.x - expected.x), abs(motion.y - expected.y)) > 1;
    const int merit = leaves ? max(min(patch.cost(expected), UNRELATED) - costs[4], 0) : UNRELATED;

    // The cost is about a cone, so its square is a paraboloid. One Newton step on both axes at once finds its lowest
    // point, also in a valley that runs aslant. The derivatives are Sobel's, and are 8 times the true ones.
    double gx = 0, gy = 0, xx = 0, yy = 0, xy = 0;
#pragma unroll
    for (int n = 0; n < 9; n++) {
        const int dx = n % 3 - 1, dy = n / 3 - 1, across = dy ? 1 : 2, down = dx ? 1 : 2;
        const double square = double(costs[n]) * costs[n];
        gx += across * dx * square, gy += down * dy * square, xy += 2 * dx * dy * square;
        xx += across * (dx ? 2 : -4) * square, yy += down * (dy ? 2 : -4) * square;
    }
    xx = fmax(xx, 0.0), yy = fmax(yy, 0.0), xy = copysign(fmin(fabs(xy), sqrt(xx * yy)), xy);
    const double ridge = RIDGE * (xx + yy) + 1;
    xx += ridge, yy += ridge;
    const int centre = costs[4];
    const double scale = 64 * (centre > 0) / (xx * yy - xy * xy);
    const auto fraction = [&](double step) { return clamp(nearest(step * scale), -FURTHEST, FURTHEST) / 64.0f; };

    // A minimum is as sharp as its flattest direction. That of an edge counts a little, for pictures that have no more.
    int flattest = 1 << 30, sharpest = 0;
#pragma unroll
    for (int n = 0; n < 4; n++) {
        const int bend = max(costs[n] + costs[8 - n] - 2 * centre, 0) * (n % 2 ? 64 : DIAGONALS) / 64;
        flattest = min(flattest, bend), sharpest = max(sharpest, bend);
    }
    const float sharpness = flattest + float(ONE_AXIS) * sharpest;
    const Size inner{frames.size.rows - 2, frames.size.columns - 2};
    const bool inside = inner.has(2 * seed.y + motion.y - 1, 2 * seed.x + motion.x - 1);
    grid.size.own(seeds)(seed.y, seed.x) = {
        motion.x + fraction(xy * gy - yy * gx), motion.y + fraction(xy * gx - xx * gy),
        inside * sharpness / (sharpness + float(SHARP)) * expf(-centre / float(COSTLY)),
        merit / float(UNRELATED)};
}
