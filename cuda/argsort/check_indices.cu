// Checks the indices that a caller gives to the `bprop` of Argsort or ChannelMaxPool.
#include "windows.cuh"

// Indices of shape (outer, picks, inner), which must differ along the middle axis unless `seen` is null.
struct Lines {
    unsigned* seen;  // a bit for each place that an index can point to, which starts as 0
    Divisor picks, inner;

    // Marks where the index at flat position i points, among `width` places. Returns whether it was marked before.
    __device__ __forceinline__ bool repeats(Index index, Index i, Index width) const {
        if (!seen) return false;
        const Index column = divmod_in_place(i, inner), line = divide(i, picks) * inner.value + column;
        const Index place = line * width + index;
        return atomicOr(seen + place / 32, 1u << place % 32) >> place % 32 & 1;
    }
};

// Each block leaves the position of one of its indices that is out of range or repeats, or -1 if there is none.
extern "C" __global__ void check_indices(const GIVEN_INDEX* __restrict__ indices, long long* bad, Index count,
                                         const Windows windows, const Lines lines) {
    if (threadIdx.x == 0) bad[blockIdx.x] = -1;
    __syncthreads();
    long long found = -1;
#pragma unroll 8
    for (Index i = thread_index(); i < count; i += Index(gridDim.x) * blockDim.x)
        if (!windows.hold(indices[i], i) || lines.repeats(indices[i], i, windows.channels.value)) found = i;
    if (found >= 0) bad[blockIdx.x] = found;
}
