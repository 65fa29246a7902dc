// Resizing in every mode, and its gradient.
//
// Along each axis a result is a short weighted sum of sources (taps.cuh). The gradient is the same sum with the weights
// transposed, so it needs no atomics, and it repeats to the bit.
//
// A block owns one tile of the result (tile.cuh), and first works out its weights (table.cuh). It filters the source
// down its columns into shared memory, and from there across its rows (filters.cuh). So both arrays move as whole rows,
// and only shared memory is gathered from.
//
// No macro depends on a side or a ratio, so a new size compiles nothing. Each variant has two kernels for tiles, which
// are unrolled for few taps and for many. Either is right for any number. A third needs no tiles (direct.cuh).
#include "direct.cuh"
#include "filters.cuh"

// The plan chooses these, since it shares out the work to match (pycudaops/layers/resize/tiling.py).
template <bool Many>
struct Unrolling {
    static constexpr int down_taps = Many ? MANY_DOWN_TAPS : FEW_DOWN_TAPS;
    static constexpr int down_repeats = Many ? MANY_DOWN_REPEATS : FEW_DOWN_REPEATS;
    static constexpr int across_taps = Many ? MANY_ACROSS_TAPS : FEW_ACROSS_TAPS;
    static constexpr int across_width = PIECE > 1 ? 1 : Many ? MANY_ACROSS_WIDTH : FEW_ACROSS_WIDTH;
    static constexpr int across_repeats = Many ? MANY_ACROSS_REPEATS : FEW_ACROSS_REPEATS;
};

// Asks L2 for the tile's source in a pass that starts at `group`, one line of 128 bytes for each item. The filter down
// keeps its loads in registers, so by itself it has too few in flight to hide the memory's latency.
__device__ __forceinline__ void prefetch(const Tile& tile, const T* source, Index group, Index end_group) {
#if defined(__CUDA_ARCH__) && !VOLUME
    const Lanes& lanes = tile.tiling.fetching;
    const Pitches& pitches = tile.arrays.source;
    const Span rows = tile.down.sources();
    const Index unit = (PIECE > 1 ? tile.arrays.channels : 1) * sizeof(T);
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < lanes.items; item += blockDim.x) {
        unsigned plane = item;
        const Index along = divmod_in_place(plane, lanes.across) * 128;
        const int row = divmod_in_place(plane, lanes.down);
        if (along >= tile.reading.count * unit || row >= rows.count || group + plane >= end_group) continue;
        const Index image = tile.arrays.first_image(group + plane);
        const Index at = image * pitches.image + (rows.first + row) * pitches.row + tile.reading.first * unit + along;
#pragma unroll
        for (int copy = 0; copy < COPIES; copy++)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(after(source, at + copy * pitches.image)));
    }
#endif
}

template <class U>
__device__ __forceinline__ void resize(const T* source, T* result, const Blend<T>& blend, const Arrays& arrays,
                                       const Tiling& tiling) {
    unsigned block = blockIdx.x;
    const int channels = PLANAR ? 1 : arrays.channels, slice = tiling.slice();
    const int first_channel = PIECE > 1 ? divmod_in_place(block, tiling.slices) * slice : 0;
    const int own_channels = min(slice, channels - first_channel);
    const Table across(tiling.across, block), down(tiling.down, block), depth(tiling.depth, block);

    // Each axis starts at another warp, so the tables are built side by side. The threads are a power of two.
    const int from_last = blockDim.x - 1 - threadIdx.x, from_middle = threadIdx.x ^ blockDim.x / 2;
    across.find_spans(tiling.across.axis, threadIdx.x), down.find_spans(tiling.down.axis, from_last);
    if (VOLUME) depth.find_spans(tiling.depth.axis, from_middle);
    if (BACKWARD) __syncthreads();
    across.find_weights(tiling.across.axis, threadIdx.x), down.find_weights(tiling.down.axis, from_last);
    if (VOLUME) depth.find_weights(tiling.depth.axis, from_middle);
#pragma unroll 1
    for (int row = threadIdx.x; row < tiling.depth.extent * tiling.down.extent; row += blockDim.x)
        *shared_array<uint4>(tiling.middle + row * tiling.middle_row + kZeros) = {};
    __syncthreads();

    Span reading = across.sources();
    if (PIECE == 1) {  // A row is then flat, and is read in whole accesses.
        const int first = reading.first * channels & -tiling.source_width;
        reading = {first, ((reading.end() * channels + tiling.source_width - 1) & -tiling.source_width) - first};
    }
    source += first_channel;
    result += across.results.first * Index(channels) + first_channel;
    result = after(result, down.results.first * arrays.result.row);

    const Index first_group = Index(block) * tiling.groups;
    const Index end_group = min(first_group + tiling.groups, (arrays.images + COPIES - 1) / COPIES);
    const int pass_groups = VOLUME ? 1 : tiling.depth.extent;
#pragma unroll 1
    for (Index group = first_group; group < end_group; group += pass_groups) {
        const int planes = VOLUME ? depth.results.count : min(Index(pass_groups), end_group - group);
        const Tile tile{arrays, tiling, depth, down, across, own_channels, reading, group, planes};
        if (group == first_group) prefetch(tile, source, group, end_group);
        else __syncthreads();  // The last pass may still be reading the middle array.

        if (PIECE > 1 || tiling.source_width > 1) filter_down<kVector, U::down_repeats, U::down_taps>(tile, source);
        else filter_down<1, SINGLE_REPEATS, U::down_taps>(tile, source);
        if (group + pass_groups < end_group) prefetch(tile, source, group + pass_groups, end_group);
        __syncthreads();
        if (U::across_width >= 4 && tiling.result_width == 4)
            filter_across<U::across_width, 1, U::across_taps>(tile, result, blend);
        else if (U::across_width >= 2 && tiling.result_width == 2)
            filter_across<PIECE == 1 ? 2 : 1, 1, U::across_taps>(tile, result, blend);
        else
            filter_across<1, U::across_repeats, U::across_taps>(tile, result, blend);
    }
}

extern "C" __global__ void __launch_bounds__(256, FEW_RESIDENT_BLOCKS)
resize_few_taps(const T* __restrict__ source, T* __restrict__ result, Blend<T> blend, Arrays arrays, Tiling tiling) {
    resize<Unrolling<false>>(source, result, blend, arrays, tiling);
}

#if HAS_MANY_TAPS
extern "C" __global__ void __launch_bounds__(256, MANY_RESIDENT_BLOCKS)
resize_many_taps(const T* __restrict__ source, T* __restrict__ result, Blend<T> blend, Arrays arrays, Tiling tiling) {
    resize<Unrolling<true>>(source, result, blend, arrays, tiling);
}
#endif

extern "C" __global__ void __launch_bounds__(256)
resize_directly(const T* __restrict__ source, T* __restrict__ result, Blend<T> blend, Arrays arrays, Boxes boxes) {
    sum_boxes(source, result, blend, arrays, boxes);
}
