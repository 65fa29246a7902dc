// The gradient of reflected or replicated padding: each pixel gets the sum over the positions that repeat it.
#include "blend.cuh"
#include "index.cuh"

using Accumulator = AccumulatorOf<ELEMENT>;

// The padding at each end is shorter than the axis.
struct PaddedAxis {
    Divisor pixels;
    int before, after;

    __device__ __forceinline__ int length() const { return before + int(pixels.value) + after; }

    // Calls visit(position) for each position of the padded axis that holds pixel i.
    template <class Visit>
    __device__ __forceinline__ void for_each_copy(int i, Visit visit) const {
        const int last = int(pixels.value) - 1;
        if (REFLECT) {
            visit(before + i);
            if (i > 0 && i <= before) visit(before - i);
            if (i < last && last - i <= after) visit(before + 2 * last - i);
        } else {
#pragma unroll 4
            for (int j = i ? before + i : 0; j <= before + i + (i == last ? after : 0); j++) visit(j);
        }
    }
};

// The images are (outer, rows, columns, inner). A thread owns ROWS elements of one column of the result.
extern "C" __global__ void fold_padding(const Accumulator* __restrict__ padded, ELEMENT* __restrict__ out,
                                        Blend<ELEMENT> blend, Index items, PaddedAxis down, PaddedAxis across,
                                        Divisor inner, Divisor bands) {
    Index image = thread_index();
    if (image >= items) return;
    const int channel = divmod_in_place(image, inner), column = divmod_in_place(image, across.pixels);
    const int top = divmod_in_place(image, bands) * ROWS, rows = down.pixels.value, step = inner.value;
    const int padded_length = across.length() * step, length = int(across.pixels.value) * step;
    padded += size_t(image) * down.length() * padded_length + channel;
    out += (size_t(image) * rows + top) * length + column * step + channel;

    Accumulator sums[ROWS] = {};
    across.for_each_copy(column, [&](int x) {
        const Accumulator* const line = padded + x * step;
        if (top > down.before && top + ROWS + down.after < rows) {  // Each row is there once, so the loads can overlap.
#pragma unroll
            for (int n = 0; n < ROWS; n++) sums[n] += line[size_t(down.before + top + n) * padded_length];
            return;
        }
#pragma unroll
        for (int n = 0; n < ROWS; n++)
            if (top + n < rows) down.for_each_copy(top + n, [&](int y) { sums[n] += line[size_t(y) * padded_length]; });
    });
#pragma unroll
    for (int n = 0; n < ROWS; n++)
        if (top + n < rows) blend.write(advance(out, n, length), sums[n]);
}
