// The patch of a seed, and what it costs to move it.
//
// Seed (y, x) sits on pixel (2y, 2x). Costs and weights are integers, so that every device and NumPy choose alike.
#pragma once
#include "grid.cuh"

constexpr int kSamples = 25;

// The descriptors of both frames, with their border.
struct Described {
    const uint4 *a, *b;
    Size size;  // without the border

    __device__ __forceinline__ Size bordered() const { return {size.rows + 2 * BORDER, size.columns + 2 * BORDER}; }
    __device__ __forceinline__ const uint4* in_source(int y, int x) const {
        return &bordered().source(a, b)(y + BORDER, x + BORDER);
    }
    __device__ __forceinline__ const uint4* in_target(int y, int x) const {
        return &bordered().target(a, b)(y + BORDER, x + BORDER);
    }
};

// Compares the census and the orientations of two pixels, and leaves out their colours.
__device__ __forceinline__ unsigned sample_cost(uint4 a, uint4 b) {
    return CENSUS * __popc(a.x ^ b.x) + __vsadu4(a.y, b.y) + __vsadu4(a.z, b.z);
}

// 5 x 5 samples, 2 pixels apart, each weighted by how like the centre its colour is. In the other frame they are
// sheared by the slopes of a model. Every second row and column is moved by a pixel: on even pixels alone, all seeds
// would see a straight edge in the same phase, and share one bias.
class Patch {
public:
    __device__ __forceinline__ Patch(const Described& frames, Point seed, const Model& model)
        : size(frames.size), centre{2 * seed.y, 2 * seed.x}, pitch(frames.bordered().columns) {
        const uint4* const own = frames.in_source(centre.y, centre.x);
        other = frames.in_target(centre.y, centre.x);
        const unsigned colour = __ldg(own).w;
#pragma unroll
        for (int t = 0; t < kSamples; t++) {
            const int r = t / 5 - 2, s = t % 5 - 2, dy = 2 * r + s % 2, dx = 2 * s - r % 2;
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
            sum += a.w * sample_cost(a, b);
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
