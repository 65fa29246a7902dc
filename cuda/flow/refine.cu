// One warp of a robust variational energy: the other frame is warped, the energy is linearised, and that is relaxed.
#include "grid.cuh"

// A thread owns one pixel. It gives the other frame's colour there, by Catmull-Rom's cubic, and how far it is seen.
extern "C" __global__ void warp_target(const Pixel* __restrict__ a, const Pixel* __restrict__ b,
                                       const float2* __restrict__ flow, float4* __restrict__ warped, const Grid grid) {
    const auto [y, x] = grid.thread();
    const Size size = grid.size;
    if (!size.has(y, x)) return;
    const float2 motion = size.own(flow)(y, x);

    // The fraction comes from the motion alone, so it is as exact in a large image as in a small one.
    struct Taps { int first; float at[4]; bool inside; };
    const auto taps_for = [](int start, float step, int count) {
        const float kept = clamp(step, float(-start), float(count - 1 - start)), whole = floorf(kept), t = kept - whole;
        return Taps{start + int(whole) - 1,
                    {((2 - t) * t - 1) * t / 2, ((3 * t - 5) * t * t + 2) / 2, ((4 - 3 * t) * t + 1) * t / 2,
                     (t - 1) * t * t / 2},
                    kept == step};
    };
    const Taps down = taps_for(y, motion.y, size.rows), across = taps_for(x, motion.x, size.columns);
    float4 sum{};
#pragma unroll
    for (int n = 0; n < 16; n++) {
        const Pixel pixel = size.target(a, b).clamped(down.first + n / 4, across.first + n % 4);
        const float tap = down.at[n / 4] * across.at[n % 4];
        sum.x += tap * pixel.x, sum.y += tap * pixel.y, sum.z += tap * pixel.z;
    }
    const float2 back = size.opposite(flow).clamped(y + nearest(motion.y), x + nearest(motion.x));
    const float miss = squared_length(motion.x + back.x, motion.y + back.y) * float(1 / (SEEN * SEEN));
    size.own(warped)(y, x) = {sum.x / kSteps, sum.y / kSteps, sum.z / kSteps,
                              (down.inside && across.inside) / (1 + miss)};
}

// The squared residual of a constancy term, and its normal equations.
struct Term {
    float xx, xy, yy, x, y, residual;

    __device__ __forceinline__ void add(float gx, float gy, float gt, float zeta) {
        const float norm = __fdividef(1, gx * gx + gy * gy + zeta * zeta);
        xx += norm * gx * gx, xy += norm * gx * gy, yy += norm * gy * gy;
        x -= norm * gx * gt, y -= norm * gy * gt, residual += norm * gt * gt;
    }
    __device__ __forceinline__ float robust_weight() const {
        return __powf(residual + float(DATA_EPSILON * DATA_EPSILON), -DATA_POWER);
    }
};

__device__ __forceinline__ float derivative(const float* at, int step) {
    return (8 * (at[step] - at[-step]) - at[2 * step] + at[-2 * step]) * (1.0f / 12);
}

// Gives two planes for each image. The first has the inverse of a pixel's 2 x 2 matrix, as xx, xy and yy, and its tie
// to the pixel on the right. The second has the right-hand side, and its tie to the pixel below.
//
// A block owns one tile, whose derivatives of both orders are taken in shared memory.
extern "C" __global__ void __launch_bounds__(256)
linearise(const Pixel* __restrict__ a, const Pixel* __restrict__ b, const float4* __restrict__ warped,
          const float2* __restrict__ flow, const Model* __restrict__ fits, const Noise* __restrict__ noise,
          float4* __restrict__ system, const Grid grid) {
    constexpr int kRows = LINEARISE_ROWS + 8, kPitch = 32 + 8;
    __shared__ float mean[3][kRows * kPitch], change[3][kRows * kPitch];
    __shared__ float mean_x[3][kRows * kPitch], mean_y[3][kRows * kPitch];
    const Size size = grid.size;
    const Point corner = grid.corner(LINEARISE_ROWS, 32);
    const int top = corner.y - 4, left = corner.x - 4, thread = threadIdx.y * 32 + threadIdx.x;
    const auto source = size.source(a, b);

    for (int n = thread; n < kRows * kPitch; n += 256) {
        const Pixel pixel = source.clamped(top + n / kPitch, left + n % kPitch);
        const float4 other = size.own(warped).clamped(top + n / kPitch, left + n % kPitch);
        const float own[3] = {pixel.x * (1.0f / kSteps), pixel.y * (1.0f / kSteps), pixel.z * (1.0f / kSteps)};
        const float moved[3] = {other.x, other.y, other.z};
#pragma unroll
        for (int c = 0; c < 3; c++) mean[c][n] = (moved[c] + own[c]) / 2, change[c][n] = moved[c] - own[c];
    }
    __syncthreads();
    for (int n = thread; n < (kRows - 4) * (kPitch - 4); n += 256) {
        // Outside the image, a derivative is that of the nearest pixel.
        const int r = 2 + n / (kPitch - 4), s = 2 + n % (kPitch - 4);
        const int from = clamp(r, -top, size.rows - 1 - top) * kPitch + clamp(s, -left, size.columns - 1 - left);
#pragma unroll
        for (int c = 0; c < 3; c++) {
            mean_x[c][r * kPitch + s] = derivative(mean[c] + from, 1);
            mean_y[c][r * kPitch + s] = derivative(mean[c] + from, kPitch);
        }
    }
    __syncthreads();

    // Noise makes false edges and gradients, so both must be stronger to count. Distrust weakens the whole data term.
    const Noise unshared = noise[Size::pair()];
    const float per_level = -1 / (float(SMOOTH_EDGE) + float(NOISE_EDGE) * unshared.levels);
    const float colour_zeta = float(COLOUR_ZETA) + unshared.levels, zeta = float(GRADIENT_ZETA) + unshared.levels;
    const float trust = 1 / (1 + float(DISTRUST) * unshared.distrust * unshared.distrust);

    // Returns the tie from a pixel to the next one down or across, and the tie times the flow's unforeseen change
    // there.
    const auto link = [&](int y, int x, int down) -> float3 {
        if (!size.has(y, x) || !size.has(y + down, x + !down)) return {};
        const Model& fit = size.halved().own(fits)(y / 2, x / 2);
        const float2 here = size.own(flow)(y, x), next = size.own(flow)(y + down, x + !down);
        const float du = next.x - here.x - float(SLOPE) * (down ? fit.u_y : fit.u_x);
        const float dv = next.y - here.y - float(SLOPE) * (down ? fit.v_y : fit.v_x);
        const float edge = __expf(colour_distance(source(y, x), source(y + down, x + !down)) * per_level);
        const float tie = (edge + float(LEAST_TIE)) *
                          __powf(du * du + dv * dv + float(SMOOTH_EPSILON * SMOOTH_EPSILON), -SMOOTH_POWER);
        return {tie, tie * du, tie * dv};
    };

    for (int r = threadIdx.y; r < LINEARISE_ROWS; r += 8) {
        const int y = corner.y + r, x = corner.x + threadIdx.x, n = (r + 4) * kPitch + threadIdx.x + 4;
        if (!size.has(y, x)) return;
        Term colour{}, gradient{};
#pragma unroll
        for (int c = 0; c < 3; c++) {
            const float xy = derivative(mean_x[c] + n, kPitch);
            colour.add(mean_x[c][n], mean_y[c][n], change[c][n], colour_zeta);
            gradient.add(derivative(mean_x[c] + n, 1), xy, derivative(change[c] + n, 1), zeta);
            gradient.add(xy, derivative(mean_y[c] + n, kPitch), derivative(change[c] + n, kPitch), zeta);
        }
        const float seen = size.own(warped)(y, x).w * trust;
        const float p = seen * float(COLOUR_WEIGHT) * colour.robust_weight(), q = seen * gradient.robust_weight();
        const float3 right = link(y, x, 0), below = link(y, x, 1), before = link(y, x - 1, 0),
                     above = link(y - 1, x, 1);
        const float ties = right.x + below.x + before.x + above.x;
        const float xx = p * colour.xx + q * gradient.xx + ties, yy = p * colour.yy + q * gradient.yy + ties;
        const float xy = p * colour.xy + q * gradient.xy, inverse = 1 / fmaxf(xx * yy - xy * xy, ties * ties + 1e-30f);
        size.plane(system, 2 * blockIdx.y)(y, x) = {yy * inverse, -xy * inverse, xx * inverse, right.x};
        size.plane(system, 2 * blockIdx.y + 1)(y, x) = {
            p * colour.x + q * gradient.x + right.y + below.y - before.y - above.y,
            p * colour.y + q * gradient.y + right.z + below.z - before.z - above.z, below.x, 0};
    }
}

// Makes up to SWEEPS sweeps of red-black over-relaxation, from the change in `in`, or else from none. With `flow`, the
// result is that plus the limited change, and otherwise the change itself.
//
// A block owns RELAX_ROWS x RELAX_COLUMNS pixels, in which each sweep spoils two more from every edge, and keeps the
// rest. A thread owns a red and a black pixel in one row of every RELAX_WARPS, whose equations stay in its registers.
extern "C" __global__ void __launch_bounds__(32 * RELAX_WARPS)
relax(const float4* __restrict__ system, const float2* __restrict__ in, const float2* __restrict__ flow,
      float2* __restrict__ out, int sweeps, const Grid grid) {
    static_assert(RELAX_COLUMNS == 64, "a warp covers a row");
    constexpr int kSide = RELAX_COLUMNS, kHalo = 2 * SWEEPS, kEach = RELAX_ROWS / RELAX_WARPS, kPitch = kSide / 2 + 2;
    __shared__ float2 shared[2][(RELAX_ROWS + 2) * kPitch];  // by colour, with a border of zeros
    const Size size = grid.size;
    const Point corner = grid.corner(RELAX_ROWS - 2 * kHalo, kSide - 2 * kHalo);

    struct Place {
        int row, column, y, x;
        int slot, left;  // in shared memory, of the pixel and of its left neighbour. The right one is next to that.
    };
    const auto place = [&](int colour, int n) {
        const int row = threadIdx.y + RELAX_WARPS * n, odd = (threadIdx.y + colour) % 2, column = 2 * threadIdx.x + odd;
        const int slot = (row + 1) * kPitch + threadIdx.x + 1;
        return Place{row, column, corner.y - kHalo + row, corner.x - kHalo + column, slot, slot - 1 + odd};
    };
    const auto for_each = [&](auto visit) {
#pragma unroll
        for (int n = 0; n < kEach; n++) visit(0, n, place(0, n)), visit(1, n, place(1, n));
    };

    for (int n = threadIdx.y * 32 + threadIdx.x; n < (RELAX_ROWS + 2) * kPitch; n += 32 * RELAX_WARPS)
        shared[0][n] = shared[1][n] = {};
    __syncthreads();
    struct Equation { float xx, xy, yy, x, y, right, below, before, above; } equations[2][kEach];
    for_each([&](int colour, int n, Place at) {
        const bool inside = size.has(at.y, at.x);
        const float4 first = inside ? size.plane(system, 2 * blockIdx.y)(at.y, at.x) : float4{};
        const float4 second = inside ? size.plane(system, 2 * blockIdx.y + 1)(at.y, at.x) : float4{};
        equations[colour][n] = {first.x, first.y, first.z, second.x, second.y, first.w, second.z};
        shared[colour][at.slot] = {first.w, second.z};
    });
    __syncthreads();
    for_each([&](int colour, int n, Place at) {
        equations[colour][n].before = shared[!colour][at.left].x;
        equations[colour][n].above = shared[!colour][at.slot - kPitch].y;
    });
    __syncthreads();
    for_each([&](int colour, int, Place at) {
        shared[colour][at.slot] = in && size.has(at.y, at.x) ? size.own(in)(at.y, at.x) : float2{};
    });

#pragma unroll 1
    for (int sweep = 0; sweep < sweeps; sweep++)
#pragma unroll
        for (int colour = 0; colour < 2; colour++) {
            __syncthreads();
#pragma unroll
            for (int n = 0; n < kEach; n++) {
                const Place at = place(colour, n);
                const Equation& e = equations[colour][n];
                const float2* const others = shared[!colour];
                const float2 before = others[at.left], right = others[at.left + 1];
                const float2 above = others[at.slot - kPitch], below = others[at.slot + kPitch];
                const float x = e.x + e.right * right.x + e.below * below.x + e.before * before.x + e.above * above.x;
                const float y = e.y + e.right * right.y + e.below * below.y + e.before * before.y + e.above * above.y;
                float2& own = shared[colour][at.slot];
                own = {own.x + float(OMEGA) * (e.xx * x + e.xy * y - own.x),
                       own.y + float(OMEGA) * (e.xy * x + e.yy * y - own.y)};
            }
        }

    for_each([&](int colour, int, Place at) {
        if (!Size{RELAX_ROWS - 2 * kHalo, kSide - 2 * kHalo}.has(at.row - kHalo, at.column - kHalo) ||
            !size.has(at.y, at.x))
            return;
        float2 result = shared[colour][at.slot];
        if (flow) {
            const float2 old = size.own(flow)(at.y, at.x);
            constexpr float kLongest = LONGEST_STEP;
            result = {old.x + clamp(result.x, -kLongest, kLongest), old.y + clamp(result.y, -kLongest, kLongest)};
        }
        size.own(out)(at.y, at.x) = result;
    });
}
