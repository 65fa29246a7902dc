// Fits an affine motion to every seed, with weights that fall across edges, and blends those fits into a flow.
//
// A weighted least-squares fit needs twelve sums. A seed's weight for another is the product of the decays on the way
// there, along a column and then a row, so the sums are linear recurrences.
#include "grid.cuh"

// Weighted sums about one seed. `a` is the offset in seeds along the first axis of the array, and `c` that across it.
// An array of them is three planes of float4 for each image.
struct Moments {
    float weight, a, c, ac, aa, cc, u, v, ua, uc, va, vc;

    // The same sums, about the seed `steps` further along.
    __device__ __forceinline__ Moments moved(float steps) const {
        Moments m = *this;
        m.aa += steps * (steps * weight - 2 * a), m.ac -= steps * c, m.a -= steps * weight;
        m.ua -= steps * u, m.va -= steps * v;
        return m;
    }
    __device__ __forceinline__ Moments transposed() const { return {weight, c, a, ac, cc, aa, u, v, uc, ua, vc, va}; }

    // Returns factor * this + other.
    __device__ __forceinline__ Moments times_plus(float factor, const Moments& other) const {
        auto sums = reinterpret<Values<float, 12>>(*this);
        const auto added = reinterpret<Values<float, 12>>(other);
#pragma unroll
        for (int n = 0; n < 12; n++) sums.at[n] = factor * sums.at[n] + added.at[n];
        return reinterpret<Moments>(sums);
    }

    static __device__ __forceinline__ Moments read(const float4* at, int plane) {
        return reinterpret<Moments>(Values<float4, 3>{{at[0], at[plane], at[2 * plane]}});
    }
    __device__ __forceinline__ void write(float4* at, int plane) const {
        const auto parts = reinterpret<Values<float4, 3>>(*this);
        at[0] = parts.at[0], at[plane] = parts.at[1], at[2 * plane] = parts.at[2];
    }
};

template <class Element>
__device__ __forceinline__ Element* own_moments(Element* batch, Size size) {
    return size.plane(batch, 3 * blockIdx.y).data;
}

// A thread owns one seed. It gives the seed's own moments, and the decays from the seeds above it and to its left. The
// latter are transposed. With `fits`, from a first fit, matches that are far from those count for less.
extern "C" __global__ void start_moments(const float4* __restrict__ seeds, const Model* __restrict__ priors,
                                         const Pixel* __restrict__ a, const Pixel* __restrict__ b,
                                         const Noise* __restrict__ noise, const Model* __restrict__ fits,
                                         float4* __restrict__ moments, float* __restrict__ decays_down,
                                         float* __restrict__ decays_across, float* __restrict__ weights,
                                         const Grid grid) {
    const Point here = grid.thread();
    const int y = here.y, x = here.x;
    const Size size = grid.size;
    if (!size.has(y, x)) return;
    const float4 seed = size.own(seeds)(y, x);
    const Model prior = size.own(priors)(y, x);
    const auto fit_at = [&](int row, int column) {
        return float2{size.own(fits)(row, column).u, size.own(fits)(row, column).v};
    };

    // Where the frames share little, as under noise or blur, the coarser level counts for more, and weights reach
    // further. A match counts only as far as the contrast around it stands out of the noise.
    const Noise unshared = noise[Size::pair()];
    const float loosened = 1 + float(DISTRUST_LOOSENS) * unshared.distrust + float(NOISE_LOOSENS) * unshared.levels;
    const auto guide = size.source(a, b);
    const float contrast = 1 + squared_length(colour_distance(guide.clamped(y, x - 2), guide.clamped(y, x + 2)),
                                              colour_distance(guide.clamped(y - 2, x), guide.clamped(y + 2, x)));
    float own = seed.z * contrast / (contrast + float(DROWNS * DROWNS) * unshared.levels * unshared.levels);
    float carried = (float(CARRY) + float(DISTRUST_CARRY) * unshared.distrust * unshared.distrust) * prior.weight;
    if (fits) {
        const float2 fit = fit_at(y, x);
        own /= 1 + squared_length(seed.x - fit.x, seed.y - fit.y) / float(TOLERANCE * TOLERANCE);
        carried /= 1 + squared_length(prior.u - fit.x, prior.v - fit.y) / float(CARRY_TOLERANCE * CARRY_TOLERANCE);
    }
    size.own(weights)(y, x) = own + carried;
    carried += float(FLOOR);
    Moments m{own + carried};
    m.u = own * seed.x + carried * prior.u, m.v = own * seed.y + carried * prior.v;
    m.write(own_moments(moments, size) + y * size.columns + x, size.rows * size.columns);

    const auto decay_from = [&](int row, int column) {
        const float4 other = size.own(seeds)(row, column);
        float distance = float(1.0 / REACH);
        if (seed.z > 0 && other.z > 0)
            distance += fmaxf(length(seed.x - other.x, seed.y - other.y) - float(JUMP_FREE), 0) * float(1.0 / JUMP);
        if (fits)
            distance += length(fit_at(y, x).x - fit_at(row, column).x, fit_at(y, x).y - fit_at(row, column).y) *
                        float(1.0 / FIT_JUMP);
        const float edge =
            colour_distance(guide(y, x), guide(row, column)) / (float(EDGE) * loosened + unshared.levels);
        return __expf(-fminf(distance / loosened + __powf(edge, EDGE_POWER), LONGEST_STEP));
    };
    size.own(decays_down)(y, x) = decay_from(max(y - 1, 0), x);
    Size{size.columns, size.rows}.own(decays_across)(x, y) = decay_from(y, max(x - 1, 0));
}

// Gives each seed the sum of its column's moments, moved to it and decayed. The result is transposed, so that the same
// kernel then takes the rows. `from_above` is scratch of the same size.
//
// A block owns LINES columns, and a thread one of the SEGMENTS parts of one. It sums up what its part passes on in both
// directions, learns from the others what enters it, and then goes down and up.
extern "C" __global__ void __launch_bounds__(LINES * SEGMENTS)
spread_moments(const float4* __restrict__ in, const float* __restrict__ decays, float4* __restrict__ from_above,
               float4* __restrict__ out, const Size size) {
    constexpr int kThreads = LINES * SEGMENTS;
    __shared__ float4 passed_down[3 * kThreads], passed_up[3 * kThreads];
    __shared__ float crossing[kThreads];  // the product of a part's decays

    const int x = blockIdx.x * LINES + threadIdx.x, plane = size.rows * size.columns;
    const int each = (size.rows + SEGMENTS - 1) / SEGMENTS, first = threadIdx.y * each;
    const int end = x < size.columns ? min(first + each, size.rows) : 0;
    in = own_moments(in, size) + x, from_above = own_moments(from_above, size) + x, decays = size.own(decays).data + x;
    out = own_moments(out, size) + x * size.rows;

    Moments down{}, up{};
    float product = 1;
#pragma unroll 4
    for (int y = first; y < end; y++) {
        const Moments own = Moments::read(in + y * size.columns, plane);
        const float decay = decays[y * size.columns];
        product *= decay;
        down = down.moved(1).times_plus(decay, own);
        up = own.moved(first - 1 - y).times_plus(product, up);
    }
    const int slot = threadIdx.y * LINES + threadIdx.x;
    down.write(passed_down + slot, kThreads), up.write(passed_up + slot, kThreads), crossing[slot] = product;
    __syncthreads();

    down = up = {};
    for (int other = threadIdx.x; other < slot; other += LINES)
        down = down.moved(each).times_plus(crossing[other], Moments::read(passed_down + other, kThreads));
    for (int other = threadIdx.x + kThreads - LINES; other > slot; other -= LINES)
        up = up.moved(-each).times_plus(crossing[other], Moments::read(passed_up + other, kThreads));

#pragma unroll 4
    for (int y = first; y < end; y++) {
        down = down.moved(1).times_plus(decays[y * size.columns], Moments::read(in + y * size.columns, plane));
        down.write(from_above + y * size.columns, plane);
    }
#pragma unroll 4
    for (int y = end - 1; y >= first; y--) {
        up.times_plus(1, Moments::read(from_above + y * size.columns, plane)).transposed().write(out + y, plane);
        up = up.times_plus(1, Moments::read(in + y * size.columns, plane))
                 .moved(-1)
                 .times_plus(decays[y * size.columns], {});
    }
}

// A thread owns one seed, and solves for its motion. The slopes are held towards the prior's.
extern "C" __global__ void solve_fits(const float4* __restrict__ moments, const float4* __restrict__ seeds,
                                      const Model* __restrict__ priors, const float* __restrict__ weights,
                                      Model* __restrict__ fits, const Grid grid) {
    const auto [y, x] = grid.thread();
    const Size size = grid.size;
    if (!size.has(y, x)) return;
    const Moments sums = Moments::read(own_moments(moments, size) + y * size.columns + x, size.rows * size.columns);
    const Moments m = sums.times_plus(1 / sums.weight, {});
    const Model prior = size.own(priors)(y, x);
    constexpr float kStiffness = STIFFNESS, kHold = 2 * STIFFNESS * KEEP;  // Seeds are 2 pixels apart.
    const float xx = fmaxf(m.cc - m.c * m.c, 0) + kStiffness, yy = fmaxf(m.aa - m.a * m.a, 0) + kStiffness;
    const float xy = m.ac - m.a * m.c, inverse = 1 / fmaxf(xx * yy - xy * xy, kStiffness * kStiffness);

    // Returns the motion, and its slopes with x and y.
    const auto solve = [&](float mean, float with_x, float with_y, float held_x, float held_y) {
        const float bx = with_x - mean * m.c + kHold * held_x, by = with_y - mean * m.a + kHold * held_y;
        const float gx = clamp((yy * bx - xy * by) * inverse, -2.0f, 2.0f),
                    gy = clamp((xx * by - xy * bx) * inverse, -2.0f, 2.0f);
        return float3{clamp(mean - gx * m.c - gy * m.a, -float(FASTEST), float(FASTEST)), gx / 2, gy / 2};
    };
    const float3 u = solve(m.u, m.uc, m.ua, prior.u_x, prior.u_y), v = solve(m.v, m.vc, m.va, prior.v_x, prior.v_y);
    Model fit{u.x, v.x, u.y, u.z, v.y, v.z, size.own(weights)(y, x), prior.settled};

    // The ground outweighs a small thing even across its edge. So a match with weight and merit stands against a fit
    // that is far from it.
    const float4 seed = size.own(seeds)(y, x);
    const bool is_outvoted = squared_length(seed.x - fit.u, seed.y - fit.v) > float(OUTVOTED * OUTVOTED);
    if (is_outvoted && seed.z > float(STAND_WEIGHT) && seed.w > float(STAND_MERIT))
        fit = {seed.x, seed.y, 0, 0, 0, 0, fit.weight, fit.settled};
    size.own(fits)(y, x) = fit;
}

// A thread owns one pixel. It blends the fits of the 3 x 3 seeds around it, by colour and by how well each explains it.
extern "C" __global__ void blend_fits(const Model* __restrict__ fits, const Pixel* __restrict__ a,
                                      const Pixel* __restrict__ b, float2* __restrict__ flow, const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const Size seeds = grid.size.halved();
    const auto source = grid.size.source(a, b), target = grid.size.target(a, b);
    const Pixel own = source(y, x);
    float sum_u = 0, sum_v = 0, total = 0;
#pragma unroll
    for (int n = 0; n < 9; n++) {
        const int row = clamp(y / 2 + n / 3 - 1, 0, seeds.rows - 1),
                  column = clamp(x / 2 + n % 3 - 1, 0, seeds.columns - 1);
        const Model fit = seeds.own(fits)(row, column);
        const float dx = x - 2 * column, dy = y - 2 * row;
        const float u = fit.u + fit.u_x * dx + fit.u_y * dy, v = fit.v + fit.v_x * dx + fit.v_y * dy;
        const float unlike = colour_distance(own, source(2 * row, 2 * column)) * float(1.0 / LIKE);
        const float unexplained =
            colour_distance(own, target.clamped(y + nearest(v), x + nearest(u))) * float(1.0 / EXPLAINS);
        const float weight = __expf(-fminf(unlike + unexplained + (dx * dx + dy * dy) / 8, 60));
        sum_u += weight * u, sum_v += weight * v, total += weight;
    }
    grid.size.own(flow)(y, x) = {sum_u / total, sum_v / total};
}
