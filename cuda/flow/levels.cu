// Takes a caller's images to `Pixel`s. `measure_brightness` is the twin of pycudaops/images/brightness.py.
#include "grid.cuh"

using T = ELEMENT;

__device__ __forceinline__ bool is_finite(double value) { return fabs(value) <= 1.7e308; }

// Strides are in elements. There is one colour or three, and any other channel is alpha.
struct Layout {
    long long image_stride, channel_stride;
    int pixel_stride, colours;

    __device__ __forceinline__ double stored(const T* images, int image, int pixel, int colour) const {
        const T value = images[image * image_stride + (long long)pixel * pixel_stride + colour * channel_stride];
        if constexpr (sizeof(T) == 2) return float(value);
        else return value;
    }

    // NaN and the infinities count as 0, so that all that follows is finite.
    __device__ __forceinline__ double read(const T* images, int image, int pixel, int colour) const {
        const double value = stored(images, image, pixel, colour);
        return is_finite(value) ? value : 0;
    }
};

// A value x has the level (x - zero) / unit * gain + lift.
struct Brightness {
    double zero, unit, gain, lift;
};

// The constants of brightness.py.
struct Rule {
    double whites[3], overshoot, enough, fill, most_gain, noise, finest_gain;
    int tail, dense_samples;
    unsigned golden_step;
    bool is_integer;
};

constexpr int kSamples = SAMPLES, kThreads = kSamples / 2;

// A bitonic network, in which a thread owns one comparison of each step.
__device__ __forceinline__ void sort_samples(double* values) {
    for (int run = 2; run <= kSamples; run *= 2)
        for (int gap = run / 2; gap; gap /= 2) {
            __syncthreads();
            const int first = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
            const double a = values[first], b = values[first + gap];
            if ((a > b) == !(first & run)) values[first] = b, values[first + gap] = a;
        }
    __syncthreads();
}

template <class Combine>
__device__ __forceinline__ double reduce_block(double value, double* scratch, Combine combine) {
    __syncthreads();
    scratch[threadIdx.x] = value;
    for (int half = kThreads / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) scratch[threadIdx.x] = combine(scratch[threadIdx.x], scratch[threadIdx.x + half]);
    }
    __syncthreads();
    return scratch[0];
}

// A block owns one image. All its threads take the same branches, and come to the same answer.
extern "C" __global__ void __launch_bounds__(kThreads)
measure_brightness(const T* __restrict__ images, Brightness* __restrict__ out, int pixels, const Layout layout,
                   const Rule rule) {
    __shared__ double values[kSamples];
    const auto place = [&](unsigned n) { return int(__umulhi(n * rule.golden_step, pixels)); };
    const auto sum_at = [&](int pixel) {
        double sum = 0;
        for (int c = 0; c < layout.colours; c++) sum += layout.read(images, blockIdx.x, pixel, c);
        return sum;
    };
    const auto least = [](double a, double b) { return fmin(a, b); };
    const auto give = [&](Brightness answer) { if (threadIdx.x == 0) out[blockIdx.x] = answer; };

    for (int n = threadIdx.x; n < kSamples; n += kThreads) values[n] = sum_at(place(n));
    sort_samples(values);
    double low = values[rule.tail] / layout.colours, high = values[kSamples - 1 - rule.tail] / layout.colours;
    const bool is_sparse = low == high;
    if (is_sparse) {
        for (int n = threadIdx.x; n < rule.dense_samples; n += kThreads) {
            const double grey = sum_at(place(n)) / layout.colours;
            low = fmin(low, grey), high = fmax(high, grey);
        }
        low = reduce_block(low, values, least), high = -reduce_block(-high, values, least);
    }

    const double spread = high - low, width = spread ? spread / rule.fill : WHITE;
    const Brightness centred{low - (width - spread) / 2, width / WHITE, 1, 0};
    double white = 0;
    for (const double each : rule.whites)
        if (!white && low / each >= -rule.overshoot && high / each <= 1 + rule.overshoot) white = each;
    if (!white) return give(centred);
    const double unit = white / WHITE, filled = spread / white;
    if (!(0 < filled && filled < rule.enough)) return give({0, unit, 1, 0});

    __syncthreads();
    double roughness = 0, step = unit;
    for (int n = threadIdx.x; n < kSamples; n += kThreads) {
        values[n] = layout.read(images, blockIdx.x, place(n), layout.colours / 2);
        roughness += fabs(sum_at(place(n)) - sum_at(max(place(n) - 1, 0)));
    }
    sort_samples(values);
    for (int n = threadIdx.x + 1; n < kSamples; n += kThreads)
        if (values[n] > values[n - 1]) step = fmin(step, values[n] - values[n - 1]);
    step = reduce_block(step, values, least);
    roughness = reduce_block(roughness, values, [](double a, double b) { return a + b; }) / kSamples / layout.colours;

    const bool is_noise = !is_sparse && roughness > rule.noise * spread;
    const double most = !is_noise ? rule.most_gain * unit / step : rule.is_integer ? unit / step : 1;
    const double gain = fmin((rule.fill + (rule.enough - rule.fill) * filled / rule.enough) / filled, most);
    if (gain > rule.finest_gain) return give(centred);
    give({0, unit, float(gain), fmin(0.0, WHITE - high / unit * gain) + fmax(0.0, -low / unit * gain)});
}

// A thread owns one pixel. It is `known` if all its colours are finite.
extern "C" __global__ void to_levels(const T* __restrict__ images, const Brightness* __restrict__ brightness,
                                     Pixel* __restrict__ out, bool* __restrict__ known, const Layout layout,
                                     const Grid grid) {
    const auto [y, x] = grid.thread();
    if (!grid.size.has(y, x)) return;
    const Brightness rule = brightness[blockIdx.y];
    int steps[3];
    bool is_known = true;
#pragma unroll
    for (int c = 0; c < 3; c++) {
        const double stored = layout.stored(images, blockIdx.y, y * grid.size.columns + x, c * (layout.colours > 1));
        const double value = is_finite(stored) ? stored : 0;
        is_known &= is_finite(stored);
        const float exact = rule.zero == 0 && rule.unit == 1 ? value : (value - rule.zero) / rule.unit;
        steps[c] = nearest(clamp(__fadd_rn(__fmul_rn(exact, rule.gain), rule.lift) * kSteps, 0.0f, 65535.0f));
    }
    grid.size.own(known)(y, x) = is_known;
    grid.size.own(out)(y, x) = make_ushort4(steps[0], steps[1], steps[2], (steps[0] + steps[1] + steps[2] + 1) / 3);
}
