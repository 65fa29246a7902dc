// Measures what the two frames of a pair do not share, whether that is noise, or detail that only one has in focus.
//
// One frame alone cannot tell noise from fine texture, and says nothing of the other's blur. Patches that match do.
#include "grid.cuh"

// A block owns one pair, and a thread one of the seeds that it samples. The green of the 5 x 5 pixels around that seed
// is compared with the green where they land. `seeds` may be those of a coarser level, whose pixels are `scale` times
// as wide.
extern "C" __global__ void __launch_bounds__(SAMPLES)
measure_noise(const Pixel* __restrict__ a, const Pixel* __restrict__ b, const float4* __restrict__ seeds,
              Noise* __restrict__ noise, const Size size, const Size seed_grid, int scale) {
    const Point place = sampled_place(seed_grid, threadIdx.x), from{2 * scale * place.y, 2 * scale * place.x};
    const float4 seed = seed_grid.own(seeds)(place.y, place.x);
    const float2 motion{scale * seed.x, scale * seed.y}, whole{floorf(motion.x), floorf(motion.y)};
    const int top = from.y + int(whole.y) - 2, left = from.x + int(whole.x) - 2;
    float landing[6][6];  // The block waits for its scattered loads, so each pixel is loaded once.
#pragma unroll
    for (int n = 0; n < 36; n++) landing[n / 6][n % 6] = size.own(b).clamped(top + n / 6, left + n % 6).y;
    int own = 0, other = 0;
    long long squares = 0, apart = 0;
#pragma unroll
    for (int n = 0; n < 25; n++) {
        const auto green = [&](int y, int x) { return float2{landing[n / 5 + y][n % 5 + x]}; };
        const long long p = size.own(a).clamped(from.y + n / 5 - 2, from.x + n % 5 - 2).y;
        const long long q = nearest(mix_corners(motion.x - whole.x, motion.y - whole.y, green).x);
        own += p, other += q, squares += p * p + q * q, apart += (p - q) * (p - q);
    }
    // These are variances in levels, so that a change of brightness counts for nothing.
    constexpr float kToLevels = 1.0f / (25 * 25 * kSteps * kSteps);
    const float texture = (25 * squares - 1ll * own * own - 1ll * other * other) * kToLevels;
    const float residual = (25 * apart - 1ll * (own - other) * (own - other)) * kToLevels;

    // Seeds with no weight count a little, for a level on which hardly any has one. The mean of a root is not much
    // moved by the few matches that are wrong.
    const float counts = seed.z > 0 ? 1 : float(UNTRUSTED) * (texture > float(FAINT));
    const float total = fmaxf(sum_in_block<SAMPLES>(counts), float(UNTRUSTED));
    const float root = sum_in_block<SAMPLES>(counts * sqrtf(sqrtf(residual))) / total;
    const float share = sum_in_block<SAMPLES>(counts * residual / (texture + float(FAINT))) / total;
    if (threadIdx.x == 0)
        noise[blockIdx.y] = {fmaxf(root * root - float(CLEAN_LEVELS), 0),
                             fmaxf(share - float(CLEAN_SHARE), 0) / float(1 - CLEAN_SHARE)};
}
