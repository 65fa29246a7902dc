// Sets counters to zero, before the launches that add to them.
extern "C" __global__ void clear(uint4* counters, size_t vectors) {
    if (const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; i < vectors) counters[i] = uint4{};
}
