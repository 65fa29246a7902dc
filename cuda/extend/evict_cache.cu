// Reads a buffer larger than the L2 cache, so that the next kernel finds none of its data there and no dirty lines.
extern "C" __global__ void evict_cache(uint4* buffer, unsigned count) {
    unsigned seen = 0;
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const uint4 word = buffer[i];
        seen |= word.x | word.y | word.z | word.w;
    }
    if (seen) buffer[0].x = 0;  // The buffer holds zeros, but the compiler must not know.
}
