// Reads a caller's guess at the forward flow.
#include "align.cuh"

__device__ __forceinline__ float2 no_guess() { return {__int_as_float(0x7fc00000), __int_as_float(0x7fc00000)}; }

struct Given {
    const ELEMENT* values;
    Size size;
    bool planar;

    // Returns NaN where there is no guess. That is also where it is beyond any image, as unknown flow in files is.
    __device__ __forceinline__ float2 at(int pair, int y, int x) const {
        const int pixel = y * size.columns + x, pixels = size.rows * size.columns;
        const ELEMENT* const own = size.plane(values, 2 * pair).data;
        const float u = own[planar ? pixel : 2 * pixel], v = own[planar ? pixels + pixel : 2 * pixel + 1];
        return fabsf(u) < FURTHEST && fabsf(v) < FURTHEST ? float2{u, v} : no_guess();
    }
};

// A block owns one pair, and a thread one of the pixels that it samples. The affine motion that fits them best is the
// alignment, if it turns or zooms too much for the search and is most of the guess. Otherwise there is none.
extern "C" __global__ void __launch_bounds__(SAMPLES)
fit_guess(const Given guess, Model* __restrict__ alignments) {
    const Point place = sampled_place(guess.size, threadIdx.x);
    const float2 motion = guess.at(blockIdx.x, place.y, place.x);
    const bool is_known = motion.x == motion.x;
    const double count = sum_in_block<SAMPLES>(int(is_known));
    const auto mean = [&](double value) { return sum_in_block<SAMPLES>(is_known ? value : 0) / fmax(count, 1.0); };

    double x = place.x, y = place.y, u = motion.x, v = motion.y;
    const double mean_x = mean(x), mean_y = mean(y), mean_u = mean(u), mean_v = mean(v);
    x -= mean_x, y -= mean_y, u -= mean_u, v -= mean_v;
    const double xx = mean(x * x) + RIDGE, xy = mean(x * y), yy = mean(y * y) + RIDGE, determinant = xx * yy - xy * xy;
    const double ux = mean(u * x), uy = mean(u * y), vx = mean(v * x), vy = mean(v * y), spread = mean(u * u + v * v);
    const double u_x = (yy * ux - xy * uy) / determinant, u_y = (xx * uy - xy * ux) / determinant;
    const double v_x = (yy * vx - xy * vy) / determinant, v_y = (xx * vy - xy * vx) / determinant;

    const Model fit{float(mean_u - u_x * mean_x - u_y * mean_y), float(mean_v - v_x * mean_x - v_y * mean_y),
                    float(u_x), float(u_y), float(v_x), float(v_y)};
    const double steepest = fmax(fmax(fabs(u_x), fabs(u_y)), fmax(fabs(v_x), fabs(v_y)));
    const bool is_most = count >= FEWEST && u_x * ux + u_y * uy + v_x * vx + v_y * vy > EXPLAINED * spread;
    const bool can_be_undone = steepest < MOST_ZOOM && area_of(fit) * (MOST_ZOOM * MOST_ZOOM) > 1;
    if (threadIdx.x == 0) alignments[blockIdx.x] = is_most && steepest > LEAST_SLOPE && can_be_undone ? fit : Model{};
}

// In the other three, a thread owns one seed of level 0. This one gives what the alignment leaves of the guess.
extern "C" __global__ void read_guess(const Given guess, const Model* __restrict__ alignments,
                                      float2* __restrict__ motions, unsigned long long* __restrict__ claims,
                                      const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const Model alignment = alignments[blockIdx.y];
    const float2 given = guess.at(blockIdx.y, 2 * y, 2 * x), aligned = motion_at(alignment, 2 * x, 2 * y);
    const float2 left = aligned_step(alignment, given.x - aligned.x, given.y - aligned.y);
    grid.size.own(motions)(y, x) = fabsf(left.x) < FURTHEST && fabsf(left.y) < FURTHEST ? left : no_guess();
    grid.size.own(claims)(y, x) = 0;
}

// Each seed claims the one where it lands. The longest motion wins, since what is in front mostly moves further.
extern "C" __global__ void claim_landings(const float2* __restrict__ motions, unsigned long long* __restrict__ claims,
                                          const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const float2 motion = grid.size.own(motions)(y, x);
    if (motion.x != motion.x) return;
    const int row = y + nearest(motion.y / 2), column = x + nearest(motion.x / 2);
    const unsigned long long pixels = abs(nearest(motion.x)) + abs(nearest(motion.y));
    if (grid.size.has(row, column))
        atomicMax(&grid.size.own(claims)(row, column), (pixels + 1) << 32 | (y * grid.size.columns + x));
}

// The backward guess is the opposite of the motion that has claimed each seed.
extern "C" __global__ void turn_guess_round(const unsigned long long* __restrict__ claims, float2* motions,
                                            const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const unsigned long long claim = grid.size.own(claims)(y, x);
    const float2 motion = claim ? grid.size.own(motions).data[unsigned(claim)] : no_guess();
    grid.size.plane(motions, gridDim.y + blockIdx.y)(y, x) = {-motion.x, -motion.y};
}
