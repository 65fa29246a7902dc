// Each block leaves one of its indices that is outside [0, limit), or 0 if there is none. `limit` is positive.
extern "C" __global__ void find_stray(const GIVEN_INDEX* __restrict__ indices, long long* strays, size_t count,
                                      long long limit) {
    if (threadIdx.x == 0) strays[blockIdx.x] = 0;
    __syncthreads();
    long long stray = 0;
#pragma unroll 8
    for (size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += size_t(gridDim.x) * blockDim.x)
        if (indices[i] < 0 || indices[i] >= limit) stray = indices[i];
    if (stray) strays[blockIdx.x] = stray;
}
