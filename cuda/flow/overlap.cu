// How much of two frames looks alike after warping, which tells a cut. It reads the `greys` of masks.cu, shrunk.
#include "grid.cuh"

// The mean products of the gradients of a and of b after warping (w), for each axis, and of b as it is, for both.
struct alignas(16) Cell {
    float aa[2], ww[2], aw[2], bb, ab;

    __device__ __forceinline__ float texture(int down) const { return fmaxf(aa[down], ww[down]); }
};

// A thread owns one cell of 4 x 4 pixels. Those past the edge repeat the last ones. It also counts those that come
// back. With the `seeds` of its level, none does unless one of its four has a weight, as hardly any has across a cut.
extern "C" __global__ void sum_cells(const Pixel* __restrict__ greys, const float4* __restrict__ seeds,
                                     Cell* __restrict__ cells, int* __restrict__ returns, const Size size,
                                     const Grid grid) {
    const auto [i, j] = grid.thread();
    if (!grid.size.has(i, j)) return;
    Pixel window[6][6];
#pragma unroll
    for (int n = 0; n < 36; n++) window[n / 6][n % 6] = size.own(greys).clamped(4 * i - 1 + n / 6, 4 * j - 1 + n % 6);
    Cell cell{};
    int returning = 0;
#pragma unroll
    for (int n = 0; n < 16; n++) {
        const int r = 1 + n / 4, s = 1 + n % 4;
#pragma unroll
        for (int down = 0; down < 2; down++) {
            int3 sobel{};
#pragma unroll
            for (int side = -1; side <= 1; side++) {
                const Pixel after = down ? window[r + 1][s + side] : window[r + side][s + 1];
                const Pixel before = down ? window[r - 1][s + side] : window[r + side][s - 1];
                const int tap = side ? 1 : 2;
                sobel.x += tap * (after.x - before.x), sobel.y += tap * (after.y - before.y);
                sobel.z += tap * (after.z - before.z);
            }
            constexpr float kScale = 1.0f / (4 * kSteps * 4);  // Sobel's taps, a level, and the root of 16 pixels
            const float a = sobel.x * kScale, w = sobel.y * kScale, b = sobel.z * kScale;
            cell.aa[down] += a * a, cell.ww[down] += w * w, cell.aw[down] += a * w;
            cell.bb += b * b, cell.ab += a * b;
        }
        returning += window[r][s].w;
    }
    bool is_matched = !seeds;
    for (int n = 0; seeds && n < 4; n++)
        is_matched |= size.halved().own(seeds).clamped(2 * i + n / 2, 2 * j + n % 2).z > 0;
    grid.size.own(cells)(i, j) = cell, grid.size.own(returns)(i, j) = is_matched * returning / SET;
}

// Pixels: those with texture, and of those, the ones that look alike only after warping, and the ones that
// look alike without it too. Those with no texture at all are counted beside the faint texture.
struct Counts {
    int textured, moving, still, flat;
};

// A block owns one of the ZONES x ZONES parts of a frame, and a thread some of its cells, each of which is judged by a
// binomial window of 5 x 5. There are two counts: of any texture, and of what is stronger than the noise. The second
// keeps a small thing in a noisy dark from being outvoted.
extern "C" __global__ void __launch_bounds__(THREADS)
count_alike(const Cell* __restrict__ cells, const int* __restrict__ returns, const Noise* __restrict__ noise,
            Counts* __restrict__ counts, const Size size, int level, float correlation) {
    const auto edge = [](int zone, int side) { return (zone * side + ZONES - 1) / ZONES; };
    const int top = edge(blockIdx.x / ZONES, size.rows), rows = edge(blockIdx.x / ZONES + 1, size.rows) - top;
    const int left = edge(blockIdx.x % ZONES, size.columns);
    const int columns = edge(blockIdx.x % ZONES + 1, size.columns) - left;
    const float grain = float(GRAIN) * noise[blockIdx.y].levels / (1 << level);
    const float least_texture[2] = {FAINT_TEXTURE, float(STRONG_TEXTURE) + grain * grain};

    Counts mine[2] = {};
    for (int place = threadIdx.x; place < rows * columns; place += THREADS) {
        const int i = top + place / columns, j = left + place % columns;
        Values<float, 8> sums{};
        float flattest = INFINITY;
#pragma unroll 5
        for (int n = 0; n < 25; n++) {
            const auto tap = [](int at) { return at == 2 ? 0.375f : at % 2 ? 0.25f : 0.0625f; };
            const Cell cell = size.own(cells).clamped(i + n / 5 - 2, j + n % 5 - 2);
            const auto values = reinterpret<Values<float, 8>>(cell);
            for (int k = 0; k < 8; k++) sums.at[k] += tap(n / 5) * tap(n % 5) * values.at[k];
            flattest = fminf(flattest, fmaxf(cell.texture(0), cell.texture(1)));
        }
        const Cell sum = reinterpret<Cell>(sums);

        // Gradients must correlate on both axes, but for one that has next to none, as along stripes. A lone straight
        // edge, such as that of a black bar, survives a cut and so counts for nothing.
        const float texture = fmaxf(sum.texture(0), sum.texture(1)), negligible = float(NEGLIGIBLE) * texture;
        const bool is_blank[2] = {sum.texture(0) < negligible, sum.texture(1) < negligible};
        // The warped frame's texture counts only where the flow comes back. Elsewhere it may be a copy of a's own.
        const int returning = size.own(returns)(i, j);
        const float seen = 2 * returning >= 16 ? texture : fmaxf(sum.aa[0], sum.aa[1]);
        mine[0].flat += 16 * (seen <= least_texture[0]);
        if ((is_blank[0] || is_blank[1]) && flattest < negligible) continue;
        bool alike = true;
        for (int down = 0; down < 2; down++)
            alike &= is_blank[down] || sum.aw[down] > correlation * sqrtf(sum.aa[down] * sum.ww[down]);
        const bool still = sum.ab > float(STILL) * sqrtf((sum.aa[0] + sum.aa[1]) * sum.bb);
        const int worth = alike * returning;
        for (int tier = 0; tier < 2; tier++)
            if (seen > least_texture[tier])
                mine[tier].textured += 16, mine[tier].moving += worth * !still, mine[tier].still += worth * still;
    }
    for (int tier = 0; tier < 2; tier++) {
        const Counts all{sum_in_block<THREADS>(mine[tier].textured), sum_in_block<THREADS>(mine[tier].moving),
                         sum_in_block<THREADS>(mine[tier].still), sum_in_block<THREADS>(mine[tier].flat)};
        if (threadIdx.x == 0) counts[(2 * blockIdx.y + tier) * ZONES * ZONES + blockIdx.x] = all;
    }
}

// A thread owns one pair, and gives the greatest of its four shares. What stands still counts only if it is spread over
// the picture, as a still camera's background is, and as a subtitle, a logo or an inset is not. Drawings on a flat
// ground, such as the letters of two title cards, look alike in part by chance, so that part is taken off.
extern "C" __global__ void judge_overlap(const Counts* __restrict__ fine, const Counts* __restrict__ coarse,
                                         float* __restrict__ shares, int pairs) {
    const int pair = blockIdx.x * blockDim.x + threadIdx.x;
    if (pair >= pairs) return;
    int flat = 0, textured = 0;
    for (int zone = 0; zone < ZONES * ZONES; zone++) {
        const Counts own = fine[2 * pair * ZONES * ZONES + zone];
        flat += own.flat, textured += own.textured;
    }
    const float flatness = __fdiv_rn(flat, max(flat + textured, 1));
    const float chance = float(CHANCE) * __saturatef((flatness - float(SOME_FLAT)) / float(MOSTLY_FLAT - SOME_FLAT));
    float greatest = chance;
    bool has_texture = false;
    for (int n = 0; n < 4; n++) {
        const Counts* const zones = (n / 2 ? coarse : fine) + (2 * pair + n % 2) * ZONES * ZONES;
        Counts all{};
        int fullest = 0, textured_zones = 0, still_zones = 0;
        for (int zone = 0; zone < ZONES * ZONES; zone++) fullest = max(fullest, zones[zone].textured);
        for (int zone = 0; zone < ZONES * ZONES; zone++) {
            const Counts own = zones[zone];
            all.textured += own.textured, all.moving += own.moving, all.still += own.still;
            if (own.textured > fullest / SPARSE) textured_zones++, still_zones += STILL_PART * own.still > own.textured;
        }
        const bool is_spread = 16 * still_zones >= SPREAD * textured_zones;
        greatest = fmaxf(greatest, __fdiv_rn(all.moving + is_spread * all.still, max(all.textured, 1)));
        has_texture |= all.textured > 0;
    }
    shares[pair] = has_texture ? (greatest - chance) / (1 - chance) : 1;
}
