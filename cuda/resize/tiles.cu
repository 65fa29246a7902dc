// Resizing in every mode, and its gradient.
//
// Along each axis a result is a short weighted sum of sources (taps.cuh). The gradient is the same sum with the weights
// transposed, so it needs no atomics, and it repeats to the bit. A block owns one tile of the result. It first works out
// that tile's weights (table.cuh). Then it filters twice (filter.cuh), and the two filters meet in shared memory:
//
//   resize_across_first  gathers across the source's rows, and then filters down.
//   resize_down_first    filters down the source's columns, and then gathers across.
//
// The filter down moves whole vectors, and the gather moves single pixels. So the plan picks the order that has the
// gather work on the fewer rows, and the filter down on the bigger array. The filter that reads the source also sums
// over a VOLUME's planes.
//
// No macro depends on a side or a ratio, so a new size compiles nothing.
#include "filter.cuh"

struct Tiling {
    Cut depth, down, across;  // Without a VOLUME, `depth` only says how many groups of images a tile holds.
    Divisor slices;
    int slice;         // the channels in a tile
    int groups;        // of images, that a block goes through with the same tables
    bool has_vectors;  // whether the rows of the array that is filtered down are whole vectors
    unsigned middle;   // where the array between the filters starts in shared memory
};

template <bool AcrossFirst>
__device__ __forceinline__ void resize(const T* source, T* result, const Blend<T>& blend, const Arrays& arrays, const Tiling& tiling) {
    unsigned block = blockIdx.x;
    const unsigned channels = PLANAR ? 1 : arrays.channels;
    const int first_channel = PLANAR ? 0 : divmod_in_place(block, tiling.slices) * tiling.slice;
    const int slice = PLANAR ? 1 : min(tiling.slice, int(channels) - first_channel);
    const Table across(tiling.across, block), down(tiling.down, block), depth(tiling.depth, block);

    // Each axis starts at another warp, so the tables are built side by side. The threads are a power of two.
    const int from_last = blockDim.x - 1 - threadIdx.x, from_middle = threadIdx.x ^ blockDim.x / 2;
    across.find_spans(tiling.across.axis, threadIdx.x), down.find_spans(tiling.down.axis, from_last);
    if (VOLUME) depth.find_spans(tiling.depth.axis, from_middle);
    if (BACKWARD) __syncthreads();
    across.find_weights(tiling.across.axis, threadIdx.x), down.find_weights(tiling.down.axis, from_last);
    if (VOLUME) depth.find_weights(tiling.depth.axis, from_middle);
    __syncthreads();

    // The middle array has results along the axis that is filtered first, and sources along the other.
    const Span rows = AcrossFirst ? down.sources() : down.results;
    Span columns = AcrossFirst ? across.results : across.sources();
    if (!AcrossFirst && PIECE == 1 && tiling.has_vectors) {
        const int first = columns.first & -kVector;
        columns = {first, min((columns.end() + kVector - 1) & -kVector, tiling.across.axis.sources()) - first};
    }
    source = AcrossFirst ? after(source, rows.first * arrays.source.row) : source + columns.first * Index(channels);
    result = after(result + across.results.first * Index(channels), down.results.first * arrays.result.row);
    const int middle_row = cell_offset(columns.count * slice);

    const Index first_group = Index(block) * tiling.groups;
    const Index end_group = min(first_group + tiling.groups, (arrays.images + COPIES - 1) / COPIES);
#pragma unroll 1
    for (Index group = first_group; group < end_group; group += VOLUME ? 1 : tiling.depth.extent) {
        const int planes = VOLUME ? depth.results.count : min(Index(tiling.depth.extent), end_group - group);
        const Tile tile{source + first_channel, result + first_channel, shared_array<Real>(tiling.middle), middle_row,
                        rows.count * middle_row, arrays, blend, depth, group, planes};
        constexpr int taps = AcrossFirst ? TAPS_A : TAPS_B;

        const auto filter_across = [&] {
            const Box box{rows.count, across.results.count, slice, channels};
            filter<AcrossFirst, true, PIECE, AcrossFirst ? ACROSS_REPEATS_A : ACROSS_REPEATS_B, taps>(tile, across, box, columns.first);
        };
        const auto filter_down = [&] {
            constexpr int repeats = AcrossFirst ? DOWN_REPEATS_A : DOWN_REPEATS_B;
            const Box box{down.results.count, columns.count, slice, channels};
            // Where a pixel's channels are not whole vectors, a row may still be. Each vector then counts as a column.
            const Box vectors = PIECE > 1 ? box : Box{box.rows, box.columns * slice / kVector, kVector, kVector};
            if (PIECE > 1 || tiling.has_vectors) filter<!AcrossFirst, false, kVector, repeats, taps>(tile, down, vectors, rows.first);
            else filter<!AcrossFirst, false, 1, SINGLE_REPEATS, taps>(tile, down, box, rows.first);
        };
        if (group > first_group) __syncthreads();  // The last pass may still be reading the middle array.
        AcrossFirst ? filter_across() : filter_down();
        __syncthreads();
        AcrossFirst ? filter_down() : filter_across();
    }
}

extern "C" __global__ void __launch_bounds__(256, RESIDENT_BLOCKS)
resize_across_first(const T* __restrict__ source, T* __restrict__ result, Blend<T> blend, const Arrays arrays, const Tiling tiling) {
    resize<true>(source, result, blend, arrays, tiling);
}

extern "C" __global__ void __launch_bounds__(256, RESIDENT_BLOCKS)
resize_down_first(const T* __restrict__ source, T* __restrict__ result, Blend<T> blend, const Arrays arrays, const Tiling tiling) {
    resize<false>(source, result, blend, arrays, tiling);
}
