// PatchMatch. A thread owns one seed, and keeps its patch in registers. Seed (y, x) sits on pixel (2y, 2x).
//
// Costs and weights are integers, so that every device and NumPy choose alike.
#include "grid.cuh"

constexpr int kSamples = 25;

// The descriptors of both frames, with their border.
struct Described {
    const uint4 *a, *b;
    Size size;  // without the border
};

// 5 x 5 samples, 2 pixels apart, each weighted by how like the centre its colour is. In the other frame they are
// sheared by the slopes of a model.
class Patch {
public:
    __device__ __forceinline__ Patch(const Described& frames, Point seed, const Model& model)
        : size(frames.size), centre{2 * seed.y, 2 * seed.x}, pitch(size.columns + 2 * BORDER) {
        const Size bordered{size.rows + 2 * BORDER, pitch};
        const uint4* const own = &bordered.source(frames.a, frames.b)(centre.y + BORDER, centre.x + BORDER);
        other = &bordered.target(frames.a, frames.b)(centre.y + BORDER, centre.x + BORDER);
        const unsigned colour = __ldg(own).w;
#pragma unroll
        for (int t = 0; t < kSamples; t++) {
            const int dy = 2 * (t / 5 - 2), dx = 2 * (t % 5 - 2);
            const uint4 sample = __ldg(own + dy * pitch + dx);
            const unsigned likeness = max(LIKENESS - int(__vsadu4(colour, sample.w)), 0);
            samples[t] = {sample.x, sample.y, sample.z, likeness * likeness * likeness * likeness >> 23};
            total_weight += samples[t].w;
            const auto shear = [&](float with_x, float with_y) {
                return nearest(clamp(with_x * dx + with_y * dy, -float(SHEAR), float(SHEAR)));
            };
            offsets[t] = (dy + shear(model.v_x, model.v_y)) * pitch + dx + shear(model.u_x, model.u_y);
        }
    }

    __device__ __forceinline__ int cost(int2 motion) const {
        if (!size.has(centre.y + motion.y, centre.x + motion.x)) return OUTSIDE;
        const uint4* const moved = other + (motion.y * pitch + motion.x);
        unsigned sum = 0;
#pragma unroll
        for (int t = 0; t < kSamples; t++) {
            const uint4 a = samples[t], b = __ldg(advance(moved, 1, offsets[t]));
            sum += a.w * (CENSUS * __popc(a.x ^ b.x) + __vsadu4(a.y, b.y) + __vsadu4(a.z, b.z));
        }
        return 16 * sum / total_weight;
    }

private:
    Size size;
    Point centre;
    int pitch;
    const uint4* other;
    uint4 samples[kSamples];  // with the weight in place of the colour
    int offsets[kSamples];
    unsigned total_weight = 0;
};

// Motion is in sixteenths of this level's pixels, and trust is up to 256.
struct alignas(16) Hint {
    int u, v, trust, beats_standing_still;

    __device__ __forceinline__ int2 rounded() const { return {(u + 8) >> 4, (v + 8) >> 4}; }
};

// Gives each seed the hint of its cell. It counts for less where standing still explains the patch as well.
// `factor` is the full-size pixels in one of the matcher's positions. Without `cells`, there are no hints.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
vet_hints(const Described frames, const int4* __restrict__ cells, Hint* __restrict__ hints, const Size cell_grid,
          int factor, int level, const Grid grid) {
    const Point seed = grid.thread();
    if (!grid.size.has(seed.y, seed.x)) return;
    const int4 cell =
        cells ? cell_grid.own(cells).clamped((seed.y << level) / factor, (seed.x << level) / factor) : int4{};
    Hint hint{16 * factor * cell.x >> level, 16 * factor * cell.y >> level};
    const Patch patch(frames, seed, Model{});
    const unsigned long long doubt = (VET * patch.cost(hint.rounded()) >> 8) + VET_FLOOR, still = patch.cost({0, 0});
    hint.trust = cell.z * still * still / (still * still + doubt * doubt), hint.beats_standing_still = doubt < still;
    grid.size.own(hints)(seed.y, seed.x) = hint;
}

__device__ __forceinline__ unsigned hash(unsigned n) {
    n = (n ^ n >> 16) * 0x7feb352d;
    n = (n ^ n >> 15) * 0x846ca68b;
    return n ^ n >> 16;
}

// Round 0 tries the prior and the hint. The others try the four neighbours `jump` seeds away, and two random steps.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
search_round(const Described frames, const Model* __restrict__ priors, const Hint* __restrict__ hints,
             const int2* __restrict__ in, int2* __restrict__ out, int round, int jump, int prior_pull,
             const Grid grid) {
    const Point seed = grid.thread();
    if (!grid.size.has(seed.y, seed.x)) return;
    const Model prior = grid.size.own(priors)(seed.y, seed.x);
    const Hint hint = grid.size.own(hints)(seed.y, seed.x);
    const Patch patch(frames, seed, prior);

    const auto candidate = [&](int number, int2 best) -> int2 {
        if (number == 0) return best;
        if (round == 0) return number == 1 ? int2{nearest(prior.u), nearest(prior.v)} : hint.rounded();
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
    for (int number = 0; number < (round ? 7 : 3); number++) {
        const int2 motion = candidate(number, best);
        if (number && motion.x == best.x && motion.y == best.y) continue;
        const auto distance = [&](int u, int v, int most) {
            return min(abs(16 * motion.x - u) + abs(16 * motion.y - v), most);
        };
        const int energy =
            patch.cost(motion) +
            prior_pull * distance(nearest(16 * prior.u), nearest(16 * prior.v), PRIOR_REACH) / PRIOR_REACH +
            HINT_PULL * hint.trust * distance(hint.u, hint.v, HINT_REACH) / (256 * HINT_REACH);
        if (energy < least) least = energy, best = motion;
    }
    grid.size.own(out)(seed.y, seed.x) = best;
}

// Gives (u, v, confidence, 0). The fraction, in 64ths, and the confidence come from the costs one pixel either way.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
polish_seeds(const Described frames, const Model* __restrict__ priors, const int2* __restrict__ field,
             float4* __restrict__ seeds, const Grid grid) {
    const Point seed = grid.thread();
    if (!grid.size.has(seed.y, seed.x)) return;
    const Patch patch(frames, seed, grid.size.own(priors)(seed.y, seed.x));
    const int2 motion = grid.size.own(field)(seed.y, seed.x);
    const int centre = patch.cost(motion);
    int sharpness = 1 << 30;
    float fraction_x = 0, fraction_y = 0;
#pragma unroll 1
    for (int down = 0; down < 2; down++) {
        const int before = patch.cost({motion.x - !down, motion.y - down});
        const int after = patch.cost({motion.x + !down, motion.y + down}), rise = max(before, after) - centre;
        const int fraction =
            rise > 0 && centre > 0 ? clamp(nearest(__fdiv_rn(32 * (before - after), rise)), -32, 32) : 0;
        (down ? fraction_y : fraction_x) = fraction / 64.0f;
        sharpness = min(sharpness, max(before + after - 2 * centre, 0));
    }
    const Size inner{frames.size.rows - 2, frames.size.columns - 2};
    const bool inside = inner.has(2 * seed.y + motion.y - 1, 2 * seed.x + motion.x - 1);
    const float confidence = inside * sharpness / (sharpness + float(SHARP)) * expf(-centre / float(COSTLY));
    grid.size.own(seeds)(seed.y, seed.x) = {motion.x + fraction_x, motion.y + fraction_y, confidence, 0};
}
