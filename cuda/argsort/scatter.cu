// The gradient of a sort: dx[row, indices[row, j]] = dy[row, j], and zeros elsewhere.
//
// Scattered stores are slow in global memory, so a block builds its part of dx in shared memory and writes it whole.
// An index outside the row is skipped, and repeated ones cannot make a kernel write out of bounds.
#include "blend.cuh"
#include "divide.cuh"
#include "shared.cuh"
#include "staging.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;
using Given = GIVEN_INDEX;

constexpr int kBatch = 8;  // loads in flight

template <class Integer>
__device__ __forceinline__ bool is_below(Integer index, unsigned limit) {
    return sizeof index == 8 ? (unsigned long long)index < limit : unsigned(index) < limit;
}

// Builds `length` elements at `dx` from `count` entries. locate(j, index) is an entry's place, or beyond `length`.
template <class Integer, class Locate>
__device__ __forceinline__ void build(T* dx, unsigned length, const T* __restrict__ dy,
                                      const Integer* __restrict__ indices, unsigned count, Blend<T> blend,
                                      Locate locate) {
    const Staging<T> staging(shared_memory, dx, dx + length);
    T* const tile = staging.mirror(dx);
    for (unsigned i = threadIdx.x; i * staging.width < staging.end; i += blockDim.x) shared_memory[i] = uint4{};
    __syncthreads();

    for (unsigned first = threadIdx.x; first < count; first += kBatch * blockDim.x) {
        Integer index[kBatch] = {};
        Bits<T, 1> value[kBatch] = {};
#pragma unroll
        for (int i = 0; i < kBatch; i++)
            if (const unsigned j = first + i * blockDim.x; j < count) index[i] = indices[j], value[i] = load<1>(dy + j);
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
            const unsigned j = first + i * blockDim.x, place = locate(j, index[i]);
            if (j < count && place < length) store_shared<1>(tile + place, value[i]);
        }
    }
    __syncthreads();

#if BLEND
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < length; i += blockDim.x) blend.write(dx + i, Accumulator(tile[i]));
#else
    staging.flush();
#endif
}

// A block owns `rows_each` whole rows.
extern "C" __global__ void __launch_bounds__(1024)
scatter_rows(const T* dy, const Given* indices, T* dx, Blend<T> blend, size_t rows, unsigned rows_each,
             unsigned width, unsigned k, Divisor by_k) {
    const size_t first = size_t(blockIdx.x) * rows_each;
    const unsigned own = min(rows - first, size_t(rows_each));
    build(dx + first * width, own * width, dy + first * k, indices + first * k, own * k, blend,
          [&](unsigned j, Given index) {
              return is_below(index, width) ? divide(j, by_k) * width + unsigned(index) : ~0u;
          });
}

// A block owns one segment of a row, and looks through all of the row's entries, which must be few.
extern "C" __global__ void __launch_bounds__(1024)
scatter_segments(const T* dy, const Given* indices, T* dx, Blend<T> blend, unsigned width, unsigned k,
                 Divisor segments) {
    unsigned row = blockIdx.x;
    const unsigned start = divmod_in_place(row, segments) * SEGMENT;
    build(dx + size_t(row) * width + start, min(width - start, unsigned(SEGMENT)), dy + size_t(row) * k,
          indices + size_t(row) * k, k, blend,
          [&](unsigned, Given index) { return is_below(index, width) ? unsigned(index) - start : ~0u; });
}

// Many entries in a wide row are first put in one bin for each segment, in any order.
struct Bins {
    unsigned width, k, capacity;
    Divisor segments, tiles;
};

struct Shared {
    unsigned values, grouped, starts, shifts;
};

// A block owns a tile of a row's entries. With GROUPED it groups them by bin in shared memory, so that it claims room
// in each bin once and writes adjacent entries together. That is pointless once there are as many bins as entries.
extern "C" __global__ void __launch_bounds__(BIN_THREADS)
fill_bins(const T* __restrict__ dy, const Given* __restrict__ indices, T* __restrict__ binned,
          unsigned short* __restrict__ places, unsigned* __restrict__ sizes, Bins bins, const Shared shared) {
    unsigned row = blockIdx.x;
    const unsigned first = divmod_in_place(row, bins.tiles) * BIN_ITEMS * BIN_THREADS, segments = bins.segments.value;
    sizes += size_t(row) * segments;
    const auto put = [&](unsigned index, unsigned slot, Bits<T, 1> value) {
        if (slot >= bins.capacity) return;  // Only repeated indices overfill a bin.
        const size_t to = (size_t(row) * segments + index / SEGMENT) * bins.capacity + slot;
        store<1>(binned + to, value), places[to] = index % SEGMENT;
    };

    unsigned index[BIN_ITEMS];
    Bits<T, 1> value[BIN_ITEMS];
#pragma unroll
    for (int i = 0; i < BIN_ITEMS; i++) {
        const unsigned j = first + i * BIN_THREADS + threadIdx.x;
        const Given given = j < bins.k ? indices[size_t(row) * bins.k + j] : -1;
        index[i] = is_below(given, bins.width) ? unsigned(given) : ~0u;
        value[i] = load_input<1>(dy + size_t(row) * bins.k + j, j < bins.k);
    }

#if GROUPED
    auto* const values = shared_array<Bits<T, 1>>(shared.values);
    unsigned* const grouped = shared_array<unsigned>(shared.grouped);
    unsigned* const starts = shared_array<unsigned>(shared.starts);  // of each bin in the tile, and then the tile's end
    unsigned* const shifts = shared_array<unsigned>(shared.shifts);  // from a place in the tile to a slot in the bin

    for (unsigned bin = threadIdx.x; bin <= segments; bin += BIN_THREADS) starts[bin] = 0;
    __syncthreads();
    unsigned rank[BIN_ITEMS];
#pragma unroll
    for (int i = 0; i < BIN_ITEMS; i++)
        if (index[i] != ~0u) rank[i] = atomicAdd(starts + index[i] / SEGMENT, 1u);
    __syncthreads();
    for (unsigned bin = threadIdx.x; bin < segments; bin += BIN_THREADS) {
        if (const unsigned count = starts[bin]) {
            starts[bin] = atomicAdd(starts + segments, count);
            shifts[bin] = atomicAdd(sizes + bin, count) - starts[bin];
        }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < BIN_ITEMS; i++) {
        if (index[i] == ~0u) continue;
        const unsigned place = starts[index[i] / SEGMENT] + rank[i];
        grouped[place] = index[i], values[place] = value[i];
    }
    __syncthreads();
#pragma unroll 4
    for (unsigned place = threadIdx.x; place < starts[segments]; place += BIN_THREADS)
        put(grouped[place], place + shifts[grouped[place] / SEGMENT], values[place]);
#else
#pragma unroll
    for (int i = 0; i < BIN_ITEMS; i++)
        if (index[i] != ~0u) put(index[i], atomicAdd(sizes + index[i] / SEGMENT, 1u), value[i]);
#endif
}

// A block owns one segment of a row, and its bin.
extern "C" __global__ void __launch_bounds__(1024)
scatter_bins(const T* binned, const unsigned short* places, const unsigned* sizes, T* dx, Blend<T> blend,
             Bins bins) {
    unsigned row = blockIdx.x;
    const unsigned start = divmod_in_place(row, bins.segments) * SEGMENT;
    const size_t bin = size_t(blockIdx.x) * bins.capacity;
    build(dx + size_t(row) * bins.width + start, min(bins.width - start, unsigned(SEGMENT)), binned + bin, places + bin,
          min(sizes[blockIdx.x], bins.capacity), blend, [](unsigned, unsigned place) { return place; });
}
