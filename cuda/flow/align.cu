// The descriptors bear only small turns and zooms. So b is first brought into line with a, and the flow is then taken
// back to b as it was. A thread owns one pixel.
#include "align.cuh"

// Where b is the larger, a pixel is the mean of a square of samples, so that it does not alias.
extern "C" __global__ void align_frame(const Pixel* __restrict__ in, const bool* __restrict__ in_known,
                                       const Model* __restrict__ alignments, Pixel* __restrict__ out,
                                       bool* __restrict__ out_known, const Grid grid) {
    const Point at = grid.thread();
    const Size size = grid.size;
    if (!size.has(at.y, at.x)) return;
    const Model alignment = alignments[blockIdx.y];
    const int side = clamp(nearest(sqrtf(area_of(alignment))), 1, MOST_SAMPLES);
    float4 sum{};
    for (int n = 0; n < side * side; n++) {
        const float dx = (n % side + 0.5f) / side - 0.5f, dy = (n / side + 0.5f) / side - 0.5f;
        const float2 motion = motion_at(alignment, at.x + dx, at.y + dy);
        const float4 sample = pixel_at(size.own(in), at, motion.x + dx, motion.y + dy);
        sum = {sum.x + sample.x, sum.y + sample.y, sum.z + sample.z, sum.w + sample.w};
    }
    const auto mean = [&](float total) { return nearest(__fdiv_rn(total, side * side)); };
    size.own(out)(at.y, at.x) = make_ushort4(mean(sum.x), mean(sum.y), mean(sum.z), mean(sum.w));
    size.own(out_known)(at.y, at.x) = is_set_at(size.own(in_known), at, motion_at(alignment, at.x, at.y));
}

// The forward flow goes on by the alignment. The backward flow first finds its pixel in the aligned b.
extern "C" __global__ void undo_alignment(const float2* __restrict__ in, const bool* __restrict__ in_valid,
                                          const Model* __restrict__ alignments, float2* __restrict__ out,
                                          bool* __restrict__ out_valid, const Grid grid) {
    const Point at = grid.thread();
    const Size size = grid.size;
    if (!size.has(at.y, at.x)) return;
    const Model alignment = alignments[Size::pair()];
    float2 first, second;
    if (Size::is_backward()) {
        const float2 motion = motion_at(alignment, at.x, at.y);
        first = aligned_step(alignment, -motion.x, -motion.y);
        second = bilinear(at, first.x, first.y, [&](int y, int x) { return size.own(in).clamped(y, x); });
    } else {
        first = size.own(in)(at.y, at.x), second = motion_at(alignment, at.x + first.x, at.y + first.y);
    }
    size.own(out)(at.y, at.x) = {first.x + second.x, first.y + second.y};
    size.own(out_valid)(at.y, at.x) = is_set_at(size.own(in_valid), at, Size::is_backward() ? first : float2{});
}
