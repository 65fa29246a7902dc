// Samples images at each pixel plus its flow: bilinearly, or with NEAREST by copying one pixel.
#include "blend.cuh"
#include "taps.cuh"

constexpr int kTaps = NEAREST ? 1 : 4;

// Returns the result of WIDTH channels, given their taps. A copy keeps every bit, so that labels of any size survive.
__device__ __forceinline__ Bits<T, WIDTH> sampled(const Bits<T, WIDTH> (&loaded)[kTaps], const Taps& taps,
                                                  const Blend<T>& blend, const T* y) {
    if (NEAREST && !BLEND) return loaded[0];
    Accumulator sums[WIDTH] = {};
#if IS_INTEGER
    Values<T, WIDTH> rounded;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
        for (int n = 0; n < kTaps; n++) sums[i] += taps.weight(n) * reinterpret<Values<T, WIDTH>>(loaded[n]).at[i];
        rounded.at[i] = T(sums[i] + 0.5f);
    }
    return reinterpret<Bits<T, WIDTH>>(rounded);
#else
#pragma unroll
    for (int n = 0; n < kTaps; n++) {
        Accumulator values[WIDTH];
        widen<T, WIDTH>(loaded[n], values);
        for (int i = 0; i < WIDTH; i++) sums[i] += taps.weight(n) * values[i];
    }
    return blend.mix<WIDTH>(y, sums);
#endif
}

// A thread owns its share of one pixel's channels, in vectors of WIDTH. It loads kBatch of those before it uses any, so
// that enough loads are in flight.
extern "C" __global__ void __launch_bounds__(256, kBlocks)
warp_forward(const T* __restrict__ x, const FlowElement* __restrict__ flow, T* __restrict__ y, Blend<T> blend,
             const __grid_constant__ Images images) {
    const Place at(images);
    const bool live = at.y < images.rows && at.x < images.columns;
    const Offset pixel = live ? Offset(at.y) * images.columns + at.x : 0;
    const Taps taps = taps_of(images, at, flow, pixel);
    const bool is_interior = __all_sync(~0u, !live || (taps.inside(0) && taps.inside(kTaps - 1)));
    if (!live) return;
    const int stride = images.sharers() * WIDTH;
    const int end = FEW_CHANNELS ? FEW_CHANNELS : min(at.first_channel + images.channels_each, images.channels);
    int channel = at.first_channel + at.lane * WIDTH;
    const Offset step = stride * images.channel_stride();
    x += at.start(images) + channel * images.channel_stride();
    y += at.start(images) + (channel * images.channel_stride() + pixel * images.pixel_stride());

    const auto write = [&](const Bits<T, WIDTH> (&loaded)[kTaps]) {
        store<WIDTH>(y, sampled(loaded, taps, blend, y));
        y += step;
    };

    // Away from the edges no load needs a test, so the loop over whole batches is compiled twice.
    const auto in_batches = [&](auto is_wanted) {
        const T *above = x + taps.offset(0), *below = x + taps.offset(2);
#pragma unroll 1
        for (; channel + (kBatch - 1) * stride < end; channel += kBatch * stride, x += kBatch * step) {
            Bits<T, WIDTH> loaded[kBatch][kTaps];
#pragma unroll
            for (int b = 0; b < kBatch; b++, above += step, below += step)
#pragma unroll
                for (int n = 0; n < kTaps; n++)
                    loaded[b][n] =
                        load_input<WIDTH>((n / 2 ? below : above) + n % 2 * images.pixel_stride(), is_wanted(n));
#pragma unroll
            for (int b = 0; b < kBatch; b++) write(loaded[b]);
        }
    };
    if (is_interior) in_batches([](int) { return true; });
    else in_batches([&](int n) { return taps.inside(n); });
#pragma unroll 1
    for (; kBatch > 1 && channel < end; channel += stride, x += step) {
        Bits<T, WIDTH> loaded[kTaps];
#pragma unroll
        for (int n = 0; n < kTaps; n++) loaded[n] = load_input<WIDTH>(x + taps.offset(n), taps.inside(n));
        write(loaded);
    }
}
