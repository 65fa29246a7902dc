// Among equally good matches, as in a repeating pattern, the least motion wins.
//
// The search cannot decide that, since a repeat that lies nearer to a whole pixel costs far less than the true match.
// So each match is set against the seed's origin, which is the caller's guess or else no motion. They are compared by
// squared differences of grey, whose minimum between pixels is known, and over many seeds.
#include "leads.cuh"

// It is in quarters of a level, so that no sum of squares overflows.
__device__ __forceinline__ int grey(Plane<const Pixel> frame, int y, int x) {
    return min(frame.clamped(y, x).w / 4, 1023);
}

// Returns a place along one axis, moved in so that `reach` around it is inside one frame, and `reach` + `more` around
// where it lands is inside the other, if that can be.
__device__ __forceinline__ int inwards(int place, int motion, int side, int reach, int more) {
    return clamp(clamp(place + motion, reach + more, side - 1 - reach - more) - motion, reach, side - 1 - reach);
}

// A seed alone sees too little to find a motion of several pixels. So on the top level a block owns a tile of 4 x 4
// seeds, and a thread one of the offsets from the tile's origin, which it tries on a large window. The offset that wins
// has the least sum of its cost and a toll on its length.
constexpr int kOffsets = 2 * RADIUS + 1, kWindow = 2 * REACH + 1;
extern "C" __global__ void __launch_bounds__(THREADS)
find_offsets(const Pixel* __restrict__ a, const Pixel* __restrict__ b, const Guess guess, int2* __restrict__ offsets,
             const Size size, const Size tiles) {
    static_assert(kOffsets * kOffsets <= THREADS);
    const Point seed{4 * int(blockIdx.x / tiles.columns) + 2, 4 * int(blockIdx.x % tiles.columns) + 2};
    const int2 origin = guess.at(seed, {0, 0});
    const int top = inwards(2 * seed.y, origin.y, size.rows, REACH, RADIUS) - REACH;
    const int left = inwards(2 * seed.x, origin.x, size.columns, REACH, RADIUS) - REACH;
    const int2 offset{int(threadIdx.x % kOffsets) - RADIUS, int(threadIdx.x / kOffsets) - RADIUS};
    const bool is_tried = offset.y <= RADIUS;
    int sum = 0, squares = 0;
    for (int y = top; y < top + kWindow * is_tried; y++)
#pragma unroll
        for (int s = 0; s < kWindow; s++) {
            const int difference = grey(size.target(a, b), y + origin.y + offset.y, left + s + origin.x + offset.x) -
                                   grey(size.source(a, b), y, left + s);
            sum += difference, squares += difference * difference;
        }
    const long long cost = squares - 1ll * sum * sum / (kWindow * kWindow);
    const long long mean = sum_in_block<THREADS>(cost) / (kOffsets * kOffsets);
    const long long energy = cost + (mean * TOLL / 256 + 1) * (abs(offset.x) + abs(offset.y));

    __shared__ unsigned long long least;
    if (threadIdx.x == 0) least = ~0ull;
    __syncthreads();
    if (is_tried) atomicMin(&least, (unsigned long long)energy << 8 | threadIdx.x);
    __syncthreads();
    if (least % 256 == threadIdx.x) tiles.own(offsets).data[blockIdx.x] = offset;
}

// The lowest cost near a motion, with the second differences there. `floor` is that cost at the best fraction.
struct Minimum {
    int2 at;
    int floor, xx, yy, xy;
};

// Walks downhill for at most `steps` pixels. A cost is the variance of the differences over 5 x 5 pixels, which are
// moved in from the edges of both frames. A step must gain enough that noise cannot lead the walk along a stripe.
__device__ __forceinline__ Minimum descend(Plane<const Pixel> source, Plane<const Pixel> target, Point seed, int2 at,
                                           int steps) {
    while (true) {
        const int y = inwards(2 * seed.y, at.y, source.rows, 2, 1), x = inwards(2 * seed.x, at.x, source.columns, 2, 1);
        int other[7][7], sums[9] = {}, costs[9] = {};
#pragma unroll
        for (int n = 0; n < 49; n++) other[n / 7][n % 7] = grey(target, y + at.y + n / 7 - 3, x + at.x + n % 7 - 3);
#pragma unroll
        for (int n = 0; n < 25; n++) {
            const int own = grey(source, y + n / 5 - 2, x + n % 5 - 2);
#pragma unroll
            for (int k = 0; k < 9; k++) {
                const int difference = other[n / 5 + k / 3][n % 5 + k % 3] - own;
                sums[k] += difference, costs[k] += difference * difference;
            }
        }
#pragma unroll
        for (int k = 0; k < 9; k++) costs[k] = (25 * costs[k] - sums[k] * sums[k]) >> 10;

        const int xx = max(costs[3] + costs[5] - 2 * costs[4], 0), yy = max(costs[1] + costs[7] - 2 * costs[4], 0);
        const int across = min(costs[3], costs[5]), down = min(costs[1], costs[7]);
        if (steps-- && LEAST_GAIN * (costs[4] - min(across, down)) > xx + yy) {
            if (across <= down) at.x += costs[3] <= costs[5] ? -1 : 1;
            else at.y += costs[1] <= costs[7] ? -1 : 1;
            continue;
        }
        // This is how far a parabola falls on each axis, within half a pixel.
        const auto fall = [](int before, int after, int bend) {
            const long long slope = abs(before - after);
            return int(slope >= bend ? (2 * slope - bend) / 8 : slope * slope / (8 * bend));
        };
        const int floor = max(costs[4] - fall(costs[3], costs[5], xx) - fall(costs[1], costs[7], yy), 0);
        return {at, floor, xx, yy, (costs[0] + costs[8] - costs[2] - costs[6]) >> 2};
    }
}

// How a seed's origin compares with its match.
struct alignas(16) Probe {
    int excess;        // Above 0, the origin fits worse than the match.
    int misfit;        // Below 0, the origin explains the pixels around the seed.
    int match_misfit;  // the same for the match
    int repeats;       // Above 0, a match elsewhere explains them too. Below 0, only the match does.
};

// What one level has for that. Only the top level has `offsets`.
struct Evidence {
    const Pixel *a, *b;
    const int2 *field, *offsets;
    Guess guess;
    Size size;

    // Also gives the minimum that is `nearest` to the origin.
    __device__ __forceinline__ Probe at(Point seed, int2& nearest) const {
        const Size seeds = size.halved();
        const int2 guessed = guess.at(seed, {0, 0});
        const int2 offset = offsets ? seeds.halved().halved().own(offsets)(seed.y / 4, seed.x / 4) : int2{};
        const auto source = size.source(a, b), target = size.target(a, b);
        const Minimum match = descend(source, target, seed, seeds.own(field)(seed.y, seed.x), 0);
        const Minimum origin = descend(source, target, seed, {guessed.x + offset.x, guessed.y + offset.y}, WALK);
        nearest = origin.at;

        // Floors are as inexact as the cost is steep. But along an edge it is flat, and a small difference tells.
        const long long dx = clamp(match.at.x - nearest.x, -4096, 4096);
        const long long dy = clamp(match.at.y - nearest.y, -4096, 4096);
        const long long apart = dx * dx + dy * dy, whole = origin.xx + origin.yy;
        const long long towards = max(origin.xx * dx * dx + 2 * origin.xy * dx * dy + origin.yy * dy * dy, 0ll);
        const bool has_ridge = 64 * towards > RIDGE * whole * apart;
        const int bend = apart <= 2 || has_ridge ? whole : towards / apart;
        const auto misfit = [](const Minimum& found) { return found.floor - EXPLAINED * (found.xx + found.yy) / 64; };
        const int allowance = (SCATTER * match.floor + TIE * bend) / 64;
        Probe probe{origin.floor - match.floor - allowance, misfit(origin), misfit(match)};
        if (apart > 2 && probe.match_misfit < -FAINT) {
            if (probe.misfit < -FAINT) probe.repeats = has_ridge ? ACROSS : 1;
            if (probe.misfit > FAINT) probe.repeats = -VETO;
        }
        return probe;
    }
};

// A thread owns one voter, which is the seed in the middle of `gap` x `gap`.
extern "C" __global__ void probe_voters(const Evidence evidence, Probe* __restrict__ votes, int gap, const Grid grid) {
    const auto [i, j] = grid.thread();
    if (!grid.size.has(i, j)) return;
    const Size seeds = evidence.size.halved();
    int2 unused;
    grid.size.own(votes)(i, j) =
        evidence.at({min(gap * i + gap / 2, seeds.rows - 1), min(gap * j + gap / 2, seeds.columns - 1)}, unused);
}

// A thread owns one voter, and adds up the 7 x 7 nearest to it. They cover the same large part of the picture on every
// level, so that a pattern whose outline or surroundings show its motion keeps that. The origin wins if it is as good
// as their matches, and explains them, and some show a repeat. A tally is whether it has, and what is far worse there.
extern "C" __global__ void count_votes(const Probe* __restrict__ votes, int2* __restrict__ tallies, const Grid grid) {
    const auto [i, j] = grid.thread();
    if (!grid.size.has(i, j)) return;
    const int top = clamp(i - 3, 0, grid.size.rows - 7), left = clamp(j - 3, 0, grid.size.columns - 7);
    int excess = 0, misfit = 0, repeats = 0, magnitude = 0;
#pragma unroll
    for (int n = 0; n < 49; n++) {
        const Probe vote = grid.size.own(votes).clamped(top + n / 7, left + n % 7);
        excess += vote.excess, misfit += vote.misfit, repeats += vote.repeats, magnitude += abs(vote.misfit);
    }
    grid.size.own(tallies)(i, j) = {excess <= 0 && misfit < 0 && repeats >= REPEATS, FAINT + magnitude / 49};
}

// A thread owns one seed. Where the origin has won, it takes the place of the match and the prior, unless it fits this
// seed far worse. The seed is then settled, and so are those below it, for as long as their matches fit.
extern "C" __global__ void prefer_origins(const Evidence evidence, const int2* __restrict__ tallies,
                                          const Model* __restrict__ priors, Model* __restrict__ new_priors,
                                          int2* __restrict__ new_field, const Size voters, int gap, const Grid grid) {
    const Point seed = grid.thread();
    if (!grid.size.has(seed.y, seed.x)) return;
    const int2 tally = voters.own(tallies)(seed.y / gap, seed.x / gap);
    const int has_won = tally.x, far_worse = tally.y;
    Model prior = grid.size.own(priors)(seed.y, seed.x);
    int2 match = grid.size.own(evidence.field)(seed.y, seed.x), origin;
    if (has_won || prior.settled) {
        const Probe own = evidence.at(seed, origin);
        prior.settled *= own.match_misfit <= far_worse;
        if (has_won && own.excess <= far_worse)
            match = origin, prior = {float(origin.x), float(origin.y)}, prior.settled = 1;
    }
    grid.size.own(new_priors)(seed.y, seed.x) = prior, grid.size.own(new_field)(seed.y, seed.x) = match;
}
