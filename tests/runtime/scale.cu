#include <cuda_fp16.h>

struct Shift {
    int whole;
    double part;
};

extern "C" __global__ void scale(T* x, __half factor, Shift shift, int extra, unsigned count) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) x[i] = float(factor) * x[i] + shift.whole + shift.part + extra;
}
