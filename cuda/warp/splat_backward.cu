// All of a splat's gradients, which each pixel gathers from its four taps.
//
// A weighted splat is y = splat(x * w) / d, where d = splat(w) + eps. So a pixel's share of a tap moves the loss by
// w / d times the tap's `pull`, which is the sum over the channels of dy * (x - y). With no weights, that is dy * x.
#include "taps.cuh"

// A thread owns its share of one pixel's channels. `lanes` is a power of two up to 32. Unwanted results are null.
extern "C" __global__ void __launch_bounds__(256, kBlocks)
splat_backward(const T* __restrict__ dy, const T* __restrict__ x, const T* __restrict__ y,
               const FlowElement* __restrict__ flow, const Accumulator* __restrict__ weights,
               const Accumulator* __restrict__ totals, Accumulator eps, T* __restrict__ dx,
               FlowElement* __restrict__ dflow, Accumulator* __restrict__ dweights,
               const __grid_constant__ Images images) {
    const Place at(images);
    const int lanes = images.sharers();
    const bool live = at.y < images.rows && at.x < images.columns;
    const Offset pixel = live ? Offset(at.y) * images.columns + at.x : 0;
    const Taps taps = taps_of(images, at, flow, pixel);
    const long long plane = at.image * images.pixels();
    const Accumulator weight = WEIGHTED ? weights[plane + pixel] : 1;
    Accumulator divisors[4], shares[4];
#pragma unroll
    for (int n = 0; n < 4; n++) {
        divisors[n] = WEIGHTED && taps.inside(n) ? denominator(totals[plane + taps.pixel(n)], eps) : 1;
        shares[n] = taps.inside(n) ? taps.weight(n) * weight / divisors[n] : 0;
    }

    Share pulls[4] = {};
    const Offset own = pixel * images.pixel_stride(), step = lanes * images.channel_stride();
    long long start = at.start(images) + at.lane * images.channel_stride();
    const int end = !live ? 0 : FEW_CHANNELS ? FEW_CHANNELS : images.channels;
#pragma unroll kBatch
    for (int channel = at.lane; channel < end; channel += lanes, start += step) {
        Accumulator value, sum = 0;
        widen<T, 1>(load_input<1>(x + start + own, WANTS_PULLS), &value);
#pragma unroll
        for (int n = 0; n < 4; n++) {
            Accumulator gradient, result;
            widen<T, 1>(load_input<1>(dy + start + taps.offset(n), taps.inside(n)), &gradient);
            widen<T, 1>(load_input<1>(y + start + taps.offset(n), WEIGHTED && WANTS_PULLS && taps.inside(n)), &result);
            sum += shares[n] * gradient, pulls[n] += gradient * (Share(value) - result);
        }
        if (WANTS_DX) dx[start + own] = T(sum);
    }
    if (!WANTS_PULLS) return;

    Share dweight = 0;
#pragma unroll
    for (int n = 0; n < 4; n++) {
        for (int flip = lanes / 2; flip; flip /= 2) pulls[n] += from_lane(pulls[n], flip);
        dweight += taps.inside(n) ? taps.weight(n) * pulls[n] / divisors[n] : 0;
        pulls[n] = taps.inside(n) ? pulls[n] * (weight / divisors[n]) : 0;
    }
    if (!live || at.lane) return;
    if (dweights) dweights[plane + pixel] = dweight;
    if (!dflow) return;
    const Share down = taps.down.share, across = taps.across.share;
    dflow[at.flow(images, pixel, 0)] = FlowElement((1 - down) * (pulls[1] - pulls[0]) + down * (pulls[3] - pulls[2]));
    dflow[at.flow(images, pixel, 1)] =
        FlowElement((1 - across) * (pulls[2] - pulls[0]) + across * (pulls[3] - pulls[1]));
}
