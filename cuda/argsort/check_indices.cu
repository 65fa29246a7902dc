// Checks the indices that a caller gives to the `bprop` of Argsort or ChannelMaxPool.
//
// A repeat is found by setting a bit for each place that an index points to. Atomics are much faster in shared memory,
// so with SEEN_IS_SHARED each run of indices holds whole lines, and its block keeps their bits there.
#include "shared.cuh"
#include "windows.cuh"

constexpr int kBatch = 8;  // loads in flight

// Indices of shape (outer, picks, inner), which must differ along the middle axis.
struct Lines {
    Divisor picks, inner;

    // Marks where the index at flat position i points, among `width` places. Returns whether it was marked before.
    __device__ __forceinline__ bool repeats(unsigned* seen, Index index, Index i, Index width) const {
        const Index column = divmod_in_place(i, inner), line = divide(i, picks) * Index(inner.value) + column;
        const Index place = line * width + index;
        return atomicOr(seen + place / 32, 1u << place % 32) >> place % 32 & 1;
    }
};

// Each block leaves the position of one of its indices that is out of range or repeats, or -1 if there is none. It takes
// `run` indices at a time. If `seen` is null and not shared, indices may repeat.
extern "C" __global__ void __launch_bounds__(THREADS)
check_indices(const GIVEN_INDEX* __restrict__ indices, long long* bad, unsigned* seen, unsigned shared_vectors,
              Index count, unsigned run, const Windows windows, const Lines lines) {
    if (threadIdx.x == 0) bad[blockIdx.x] = -1;
    __syncthreads();
    if (SEEN_IS_SHARED) seen = shared_array<unsigned>(0);
    for (Index start = Index(blockIdx.x) * run; start < count; start += Index(gridDim.x) * run) {
        if (SEEN_IS_SHARED) {
            for (unsigned i = threadIdx.x; i < shared_vectors; i += THREADS) shared_memory[i] = uint4{};
            __syncthreads();
        }
        const unsigned length = min(count - start, Index(run));
        for (unsigned first = threadIdx.x; first < length; first += kBatch * THREADS) {
            GIVEN_INDEX index[kBatch] = {};
#pragma unroll
            for (int i = 0; i < kBatch; i++)
                if (const unsigned j = first + i * THREADS; j < length) index[i] = indices[start + j];
#pragma unroll
            for (int i = 0; i < kBatch; i++) {
                const unsigned j = first + i * THREADS;
                if (j >= length) break;
                const Index position = start + j, among_seen = SEEN_IS_SHARED ? j : position;
                const bool is_bad = !windows.hold(index[i], position) ||
                                    (seen && lines.repeats(seen, index[i], among_seen, windows.channels.value));
                if (is_bad) bad[blockIdx.x] = position;
            }
        }
        if (SEEN_IS_SHARED) __syncthreads();
    }
}
