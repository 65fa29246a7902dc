// What the kernels of gaussian_pool.cu share: the filter across a row, and access to a band of an image.
//
// A thread filters CHANNELS adjacent channels across a row. If that is all of them its pixels are adjacent too, and
// one access can cover several. IN_WIDTH and OUT_WIDTH are the elements in one access to each array. INNER is 0 unless
// the channel count is compiled in.
#pragma once
#include "blend.cuh"
#include "filter.cuh"
#include "index.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;
using Y = Axis<BACKWARD, WINDOW_Y, STRIDE_Y, PAD_Y, EDGE_Y, REACH_Y, RUN_Y>;
using X = Axis<BACKWARD, WINDOW_X, STRIDE_X, PAD_X, EDGE_X, REACH_X, RUN_X>;
constexpr bool kDense = INNER == CHANNELS;
constexpr int kRunLength = X::outputs * CHANNELS;

struct Geometry {
    int in_rows, in_length, out_rows, out_length, inner;
    Divisor groups;    // of CHANNELS in a pixel
    Divisor runs;      // across a row, or across a tile
    Divisor row_runs;  // down an image
};

// The accesses, of Width elements each, that cover a thread's Pixels in one row. They begin `Behind` pixels before an
// origin that is aligned.
template <int Pixels, int Behind, int Width>
struct Span {
    static constexpr int skip = (Width - Behind * CHANNELS % Width) % Width;
    static constexpr int accesses = (skip + Pixels * CHANNELS + Width - 1) / Width;

    static __device__ __forceinline__ int offset(int access, int inner) {
        return kDense ? access * Width - skip - Behind * CHANNELS : (access - Behind) * inner;
    }
};

template <class Element, int Width>
using Fetched = Values<Bits<Element, Width>, Span<X::inputs, X::behind, Width>::accesses>;

// Gathers the inputs of one run across a row. read(offset) makes one access, relative to the run's origin.
template <class Element, int Width, class Read>
__device__ __forceinline__ Fetched<Element, Width> fetch_run(int inner, Read read) {
    using S = Span<X::inputs, X::behind, Width>;
    Fetched<Element, Width> fetched;
#pragma unroll
    for (int i = 0; i < S::accesses; i++) fetched.at[i] = read(S::offset(i, inner));
    return fetched;
}

template <class Element, int Width>
__device__ __forceinline__ Values<Accumulator, kRunLength> filter_across(const Fetched<Element, Width>& fetched,
                                                                 const Weights<X, Accumulator>& weights, int run) {
    using S = Span<X::inputs, X::behind, Width>;
    Accumulator input[S::accesses * Width];
#pragma unroll
    for (int i = 0; i < S::accesses; i++) widen<Element, Width>(fetched.at[i], input + i * Width);

    Values<Accumulator, kRunLength> result;
    Filter<X, Accumulator, CHANNELS> filter{weights, run};
#pragma unroll
    for (int m = 0; m < X::inputs; m++)
        filter.feed(m, input + S::skip + m * CHANNELS, [&](int n, const Accumulator* sums) {
#pragma unroll
            for (int i = 0; i < CHANNELS; i++) result.at[n * CHANNELS + i] = sums[i];
        });
    return result;
}

// Hands the results of one run to write(offset, values), an access at a time.
template <int Width, class Write>
__device__ __forceinline__ void scatter_run(const Accumulator* values, int inner, Write write) {
    using S = Span<X::outputs, 0, Width>;
#pragma unroll
    for (int i = 0; i < S::accesses; i++) write(S::offset(i, inner), values + i * Width);
}

// One band of an array, seen from element `origin` of its rows. What lies outside the image is zero, and not written.
template <class Element, int RowsBehind>
struct Band {
    Element* first;
    int start, rows_left, origin, length;

    __device__ __forceinline__ Band(Element* array, Index image, int start, int rows, int origin, int length)
        : first(array + ((long long)image * rows + start) * length + origin),
          start(start), rows_left(rows - start), origin(origin), length(length) {}

    __device__ __forceinline__ bool holds(int row, int offset) const {
        const bool below_top = row >= RowsBehind || start + row >= 0;
        return below_top & (row < rows_left) & (unsigned(origin + offset) < unsigned(length));
    }
    __device__ __forceinline__ Element* nearest_row(int row) const {
        return first + (long long)max(min(row, rows_left), -start) * length;
    }
    __device__ __forceinline__ Element* address(int row, int offset) const {
        Element* const line = advance(first, row, length);
        return INNER ? line + offset : advance(line, 1, offset);
    }

    __device__ __forceinline__ Bits<T, IN_WIDTH> read(int row, int offset) const {
        return load_input<IN_WIDTH>(address(row, offset), holds(row, offset));
    }
    __device__ __forceinline__ void write(int row, int offset, const Accumulator* values, const Blend<T>& blend) const {
        if (holds(row, offset)) blend.write<OUT_WIDTH>(address(row, offset), values);
    }
};

// The input and output of one band.
struct BandPair {
    int run;
    Band<const T, Y::behind> in;
    Band<T, 0> out;
};

__device__ __forceinline__ BandPair locate(const T* in, T* out, const Geometry& g, Index band, int in_origin,
                                        int out_origin) {
    const int run = divmod_in_place(band, g.row_runs);
    return {run,
            {in, band, run * Y::input_step - Y::behind, g.in_rows, in_origin, g.in_length},
            {out, band, run * Y::outputs, g.out_rows, out_origin, g.out_length}};
}
