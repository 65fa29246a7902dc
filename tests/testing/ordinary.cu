// Kernels as people write them, with none of our headers. Each runs as one block of 64 threads.
#include <cuda_runtime.h>

extern "C" __global__ void sum_by_shuffles(const float* x, float* out) {
    __shared__ float partial[2];
    float sum = x[threadIdx.x];
    for (int step = warpSize / 2; step; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    __syncthreads();
    out[threadIdx.x] = partial[0] + partial[1];
}

extern "C" __global__ void shuffle_in_groups(const float* x, float* out) {
    const unsigned mask = __ballot_sync(~0u, threadIdx.x % 32 < 16);
    double value = x[threadIdx.x];
    if (threadIdx.x % 32 < 16) value = __shfl_sync(mask, value, 1, 8) + __shfl_xor_sync(mask, value, 1);
    out[threadIdx.x] = value;
}

template <class T>
__device__ T mirrored(T value) {
    extern __shared__ __align__(16) unsigned char raw[];
    T* const values = reinterpret_cast<T*>(raw);
    values[threadIdx.x] = value;
    __syncthreads();
    return values[blockDim.x - 1 - threadIdx.x];
}

extern "C" __global__ void mirror(const float* x, float* out) { out[threadIdx.x] = mirrored(x[threadIdx.x]); }

extern "C" __global__ void atomics(const float* x, float* out) {
    extern __shared__ float total[];
    __shared__ int least;
    if (threadIdx.x == 0) total[0] = 0, least = 1000;
    __syncthreads();
    atomicAdd(total, x[threadIdx.x]);
    atomicMin(&least, __float2int_rd(-x[threadIdx.x]));
    __syncthreads();
    out[threadIdx.x] = total[0] + least;
}

extern "C" __global__ void votes(const float* x, float* out) {
    const float value = x[threadIdx.x];
    const int any = __syncthreads_or(value > 60), all = __syncthreads_and(value > 1);
    out[threadIdx.x] = any + 2 * all + 4 * __syncthreads_count(value < 10) + 1000 * __any_sync(~0u, value > 60);
}

extern "C" __global__ void arithmetic(const float* x, float* out) {
    const float value = x[threadIdx.x], negated = __uint_as_float(__float_as_uint(value) ^ 1u << 31);
    out[threadIdx.x] = rsqrtf(value) + abs(negated) + __expf(negated) + __saturatef(value) + min(value, 2.0f);
}
