// Finds where each key's items begin among sorted keys. A binary search takes as long for a crowded key as for any.
extern "C" __global__ void find_starts(const unsigned* __restrict__ sorted, unsigned count, int* __restrict__ starts,
                                       unsigned groups) {
    const unsigned key = blockIdx.x * blockDim.x + threadIdx.x;
    if (key > groups) return;
    unsigned low = 0, high = count;
    while (low < high) {
        const unsigned middle = (low + high) / 2;
        if (sorted[middle] < key) low = middle + 1;
        else high = middle;
    }
    starts[key] = low;
}
