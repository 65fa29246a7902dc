// The sums of scatter.cu with no atomics, so that they repeat to the bit.
//
// Each pixel gets the number of the cell that it lands in, which is the square between its four taps. A stable sort
// groups the pixels by cell. Each result then gathers from the four cells around it, always in the same order.
#include "taps.cuh"

constexpr int kChannels = WIDTH;  // of a thread
constexpr int kCrowd = 64;        // A thread with more terms than this gets the whole warp's help.

// There are fewer than 2^31 cells, and so fewer pixels. Cells begin one before the image's first row and column.
struct Numbering {
    Divisor rows, columns, parts;
    unsigned cells;

    __device__ __forceinline__ Place place_of(unsigned pixel) const {
        const int x = divmod_in_place(pixel, columns), y = divmod_in_place(pixel, rows);
        return Place(pixel, y, x);
    }
};

__device__ __forceinline__ unsigned cell_at(const Images& images, unsigned image, int top, int left) {
    return (image * (images.rows + 1) + top + 1) * (images.columns + 1) + left + 1;
}

extern "C" __global__ void find_cells(const FlowElement* __restrict__ flow, unsigned* __restrict__ keys, unsigned count,
                                      const Numbering numbering, const __grid_constant__ Images images) {
    const Index pixel = thread_index();
    if (pixel >= count) return;
    const Place at = numbering.place_of(pixel);
    const Taps taps = taps_of(images, at, flow, Offset(at.y) * images.columns + at.x);
    const int top = taps.down.first, left = taps.across.first;
    const bool lands = unsigned(top + 1) <= images.rows && unsigned(left + 1) <= images.columns;
    keys[pixel] = lands ? cell_at(images, at.image, top, left) : numbering.cells;
}

// A thread owns one of the `parts` of a pixel's channels. `order` and `starts` are those of groups.cu.
extern "C" __global__ void __launch_bounds__(256)
gather_cells(const T* __restrict__ terms, const FlowElement* __restrict__ flow,
             const Accumulator* __restrict__ weights, const Accumulator* __restrict__ totals, Accumulator eps,
             T* __restrict__ out, const int* __restrict__ order, const int* __restrict__ starts, Index count,
             const Numbering numbering, const __grid_constant__ Images images) {
    const bool live = thread_index() < count;
    Index rest = live ? thread_index() : 0;
    int part = PLANAR ? 0 : divmod_in_place(rest, numbering.parts);
    const int x = divmod_in_place(rest, numbering.columns), y = divmod_in_place(rest, numbering.rows);
    if (PLANAR) part = divmod_in_place(rest, numbering.parts);
    const Place at(rest, y, x);
    const Offset pixel = Offset(y) * images.columns + x;
    const Accumulator divisor = WEIGHTED ? denominator(totals[at.image * images.pixels() + pixel], eps) : 1;

    // Adds one term of `order` that is meant for the pixel (to_y, to_x).
    const auto add = [&](Accumulator(&sums)[kChannels], int item, int to_y, int to_x, int of_part, Accumulator over) {
        const Place from = numbering.place_of(item);
        const Offset source = Offset(from.y) * images.columns + from.x;
        const Taps taps = taps_of(images, from, flow, source);
        const bool is_below = to_y > taps.down.first, is_right = to_x > taps.across.first;
        Accumulator share = taps.weight(2 * is_below + is_right);
        if (WEIGHTED) share = share * weights[item] / over;
        const T* const first = terms + from.start(images) + source * images.pixel_stride();
#pragma unroll
        for (int i = 0; i < kChannels; i++) {
            const int channel = min(of_part * kChannels + i, images.channels - 1);
            sums[i] += share * Accumulator(first[channel * images.channel_stride()]);
        }
    };

    Accumulator sums[kChannels] = {};
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int top = y - 1; top <= y; top++) {
        const unsigned cell = cell_at(images, at.image, top, x - 1);
        const int begin = starts[cell], end = live ? starts[cell + 2] : begin;
        const bool is_crowded = end - begin > kCrowd;
#pragma unroll 1
        for (int entry = begin; !is_crowded && entry < end; entry++) add(sums, order[entry], y, x, part, divisor);
        for (unsigned waiting = __ballot_sync(~0u, is_crowded); waiting; waiting &= waiting - 1) {
            const int owner = __ffs(waiting) - 1;
            const auto owners = [&](auto value) { return __shfl_sync(~0u, value, owner); };
            Accumulator helped[kChannels] = {};
            const int last = owners(end), to_y = owners(y), to_x = owners(x), of_part = owners(part);
            const Accumulator over = owners(divisor);
#pragma unroll 4
            for (int entry = owners(begin) + lane; entry < last; entry += 32)
                add(helped, order[entry], to_y, to_x, of_part, over);
#pragma unroll
            for (int i = 0; i < kChannels; i++)
                if (const Accumulator sum = sum_of_all_lanes(helped[i]); lane == owner) sums[i] += sum;
        }
    }
    out += at.start(images) + pixel * images.pixel_stride();
#pragma unroll
    for (int i = 0; i < kChannels; i++)
        if (const int channel = part * kChannels + i; live && channel < images.channels)
            out[channel * images.channel_stride()] = T(sums[i]);
}
