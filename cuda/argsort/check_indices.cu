// Checks the indices that a caller gives to the `bprop` of Argsort or ChannelMaxPool.
#include "windows.cuh"

// Each block leaves the position of one of its indices that is out of range, or -1 if there is none.
extern "C" __global__ void find_stray(const GIVEN_INDEX* __restrict__ indices, long long* strays, Index count,
                                      const Windows windows) {
    if (threadIdx.x == 0) strays[blockIdx.x] = -1;
    __syncthreads();
    long long stray = -1;
#pragma unroll 8
    for (Index i = thread_index(); i < count; i += Index(gridDim.x) * blockDim.x)
        if (!windows.hold(indices[i], i)) stray = i;
    if (stray >= 0) strays[blockIdx.x] = stray;
}
