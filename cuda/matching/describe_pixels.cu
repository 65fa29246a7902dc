// The eight channels of oriented gradients at each pixel, and their means over blocks of pixels. blockIdx.y
// counts the images.
#include <math.h>

#define WIDE_INDEX 0
#include "index.cuh"

constexpr int kTile = TILE, kHalo = HALO, kSide = kTile + 2 * kHalo;
static_assert(kHalo == 3 * 2 + 1, "three blurs reach two pixels each, and a difference reaches one");

struct Blur {
    float taps[3];  // from the centre out

    __device__ __forceinline__ float operator()(const float* at, int step) const {
        return taps[0] * at[0] + taps[1] * (at[-step] + at[step]) + taps[2] * (at[-2 * step] + at[2 * step]);
    }
};

// A block owns one tile, and takes it through every stage in shared memory. Each stage covers less of the halo. Outside
// the image it holds the value of the nearest pixel, which replicates the borders for the next. `planes` is
// (8, rows, columns).
extern "C" __global__ void __launch_bounds__(256)
describe_pixels(const PIXEL* __restrict__ image, float* __restrict__ planes, int rows, int columns, int channels,
                float gain, const Blur blur) {
    __shared__ float smooth[kSide * kSide], first[kSide * kSide], second[kSide * kSide];
    image += (long long)blockIdx.y * rows * columns * channels, planes += 8ll * blockIdx.y * rows * columns;
    const int across = (columns + kTile - 1) / kTile;
    const int top = int(blockIdx.x) / across * kTile - kHalo, left = int(blockIdx.x) % across * kTile - kHalo;

    // Sets `to` to value(offset of the nearest pixel), but for a margin on each axis.
    const auto stage = [&](float* to, int margin_y, int margin_x, auto value) {
        const int width = kSide - 2 * margin_x;
        for (int n = threadIdx.x; n < (kSide - 2 * margin_y) * width; n += blockDim.x) {
            const int r = margin_y + n / width, s = margin_x + n % width;
            const int y = max(min(r, rows - 1 - top), -top), x = max(min(s, columns - 1 - left), -left);
            to[r * kSide + s] = value(y * kSide + x);
        }
        __syncthreads();
    };

    stage(first, 0, 0, [&](int n) {
        const PIXEL* const pixel = image + ((long long)(top + n / kSide) * columns + left + n % kSide) * channels;
        return gain * (channels < 3 ? float(pixel[0]) : (float(pixel[0]) + float(pixel[1]) + float(pixel[2])) / 3);
    });
    stage(second, 2, 0, [&](int n) { return blur(first + n, kSide); });
    stage(smooth, 2, 2, [&](int n) { return blur(second + n, 1); });
    for (int k = 0; k < 8; k++) {
        const float cosine = cosf(k * float(M_PI / 4)), sine = sinf(k * float(M_PI / 4));
        stage(first, 3, 3, [&](int n) {
            const float gx = smooth[n + 1] - smooth[n - 1], gy = smooth[n + kSide] - smooth[n - kSide];
            return fmax(gx * cosine + gy * sine, 0.0f);
        });
        stage(second, 5, 3, [&](int n) { return blur(first + n, kSide); });
        stage(first, 5, 5, [&](int n) { return tanhf(0.1f * blur(second + n, 1)); });
        stage(second, 7, 5, [&](int n) { return blur(first + n, kSide); });
        for (int n = threadIdx.x; n < kTile * kTile; n += blockDim.x) {
            const int r = kHalo + n / kTile, s = kHalo + n % kTile;
            if (top + r < rows && left + s < columns)
                planes[((long long)k * rows + top + r) * columns + left + s] = blur(second + r * kSide + s, 1);
        }
    }
}

// A thread owns one channel of one block. `means` is (rows / side, columns / side, 8).
extern "C" __global__ void average_blocks(const float* __restrict__ planes, float* __restrict__ means, int rows,
                                          int columns, int side) {
    const int across = columns / side, block = thread_index() / 8, k = thread_index() % 8;
    if (block >= rows / side * across) return;
    planes += 8ll * blockIdx.y * rows * columns, means += 8ll * blockIdx.y * (rows / side * across);
    const float* const first = planes + ((long long)k * rows + block / across * side) * columns + block % across * side;
    float sum = 0;
    for (int r = 0; r < side; r++)
        for (int s = 0; s < side; s++) sum += first[r * columns + s];
    means[thread_index()] = sum / (side * side);
}
