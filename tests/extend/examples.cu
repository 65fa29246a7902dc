// Kernels for the tests of plans. They are written as a user would: with few of our headers, and no tuning.
#include "blend.cuh"
#include "divide.cuh"

struct Line {
    char unused;
    double slope;
    float offsets[2];
};

extern "C" __global__ void __launch_bounds__(256) line(const float* in, float* out, Line line, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
#if NEGATE
    if (i < count) out[i] = -(line.slope * in[i] + line.offsets[i % 2]) * SCALE;
#else
    if (i < count) out[i] = (line.slope * in[i] + line.offsets[i % 2]) * SCALE;
#endif
}

extern "C" __global__ void number_threads(int* out) {
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const int number = block * blockDim.x * blockDim.y * blockDim.z + thread;
    out[number] = number;
}

extern "C" __global__ void gate(const double* x, const double* g, double* y, Blend<double> blend, double sharpness,
                                int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) blend.write(y + i, tanh(sharpness * x[i] * g[i]));
}

extern "C" __global__ void gate_backward(const double* dy, const double* x, const double* g, const double* y,
                                         double* dx, double* dg, double sharpness, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const double inner = dy[i] * (1 - y[i] * y[i]) * sharpness;
    dx[i] = inner * g[i], dg[i] = inner * x[i];
}

extern "C" __global__ void combine(const double* x, const double* other, double* out, Blend<double> blend, double a,
                                   double b, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) blend.write(out + i, a * x[i] + (other ? b * other[i] : 0));
}
