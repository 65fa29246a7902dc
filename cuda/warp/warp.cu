// Samples images bilinearly at each pixel plus its flow, and the gradients of that.
//
// A pixel's channels are shared out among `lanes` adjacent threads. In NCHW, and for a few channels, that is one
// thread, and the warp runs along a row. Otherwise it is as many as keep the warp's accesses adjacent.
#include <math.h>

#include "blend.cuh"
#include "index.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;
using FlowElement = FLOW_ELEMENT;
using Shift = AccumulatorOf<FlowElement>;  // A 16-bit flow is widened before its fraction is taken.
using Widest = decltype(Accumulator() + Shift());
#if BACKWARD
using Share = Widest;  // A float64 flow gets a gradient that is as exact, whatever the type of the images.
#else
using Share = Accumulator;
#endif
constexpr int kBatch = BATCH;

// Asking for more blocks than a multiprocessor holds is a warning.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int kBlocks = BLOCKS;
#else
constexpr int kBlocks = BLOCKS < 4 ? BLOCKS : 4;
#endif

struct Images {
    int rows, columns, channels;
    int channels_each;  // for a block
    Divisor lanes, tiles_across, tiles_down, channel_parts;

    // Strides are in elements. FEW_CHANNELS is their number in NHWC if one thread has them all, and otherwise 0.
    __device__ __forceinline__ Offset pixels() const { return Offset(rows) * columns; }
    __device__ __forceinline__ int pixel_stride() const { return PLANAR ? 1 : FEW_CHANNELS ? FEW_CHANNELS : channels; }
    __device__ __forceinline__ Offset channel_stride() const { return PLANAR ? pixels() : 1; }
    __device__ __forceinline__ int sharers() const { return PLANAR || FEW_CHANNELS ? 1 : lanes.value; }
};

// Where a thread works.
struct Place {
    long long image;
    int y, x, lane = 0, first_channel = 0;

    __device__ __forceinline__ explicit Place(const Images& images) {
        unsigned block = blockIdx.x;
        Index across = Index(divmod_in_place(block, images.tiles_across)) * blockDim.x + threadIdx.x;
        y = divmod_in_place(block, images.tiles_down) * blockDim.y + threadIdx.y;
        if (PLANAR && !BACKWARD) first_channel = divmod_in_place(block, images.channel_parts) * images.channels_each;
        if (!PLANAR && !FEW_CHANNELS) lane = divmod_in_place(across, images.lanes);
        x = across, image = block;
    }

    // The offsets of this thread's image, and of the u and v of a pixel of it.
    __device__ __forceinline__ long long start(const Images& images) const {
        return image * images.channels * images.pixels();
    }
    __device__ __forceinline__ long long flow(const Images& images, Offset pixel, int axis) const {
        return image * 2 * images.pixels() + (PLANAR ? axis * images.pixels() + pixel : 2 * pixel + axis);
    }
};

// Along one axis: the first of two pixels, the second one's share, and whether that share follows the flow.
struct Step {
    int first;
    Share share;
    bool moves;

    // The fraction comes from the flow alone, so it is as exact in a large image as in a small one.
    __device__ __forceinline__ Step(int start, Shift flow, int count) {
        const Shift kept = fmin(fmax(flow, -Shift(LARGEST_FLOW)), Shift(LARGEST_FLOW));  // NaN becomes the least.
        const Shift whole = floor(kept);
        first = start + int(whole), share = Widest(kept) - whole, moves = true;
        if (REPLICATE && (first < 0 || (first == 0 && share == 0))) first = 0, share = 0, moves = false;
        if (REPLICATE && first >= count - 1) first = count - 1, share = 0, moves = false;
    }
};

// The four pixels around a point. Tap n is below if n & 2, and to the right if n & 1.
struct Taps {
    const Images& images;
    Step down, across;

    __device__ __forceinline__ bool inside(int n) const {
        return unsigned(down.first + n / 2) < images.rows && unsigned(across.first + n % 2) < images.columns;
    }
    __device__ __forceinline__ Accumulator weight(int n) const {
        return (n / 2 ? down.share : 1 - down.share) * (n % 2 ? across.share : 1 - across.share);
    }
    // It means nothing, and may have wrapped round, unless the tap is inside.
    __device__ __forceinline__ Offset offset(int n) const {
        return (Index(down.first + n / 2) * images.columns + across.first + n % 2) * images.pixel_stride();
    }
};

__device__ __forceinline__ Taps taps_of(const Images& images, const Place& at, const FlowElement* flow, Offset pixel) {
    return {images, Step(at.y, flow[at.flow(images, pixel, 1)], images.rows),
            Step(at.x, flow[at.flow(images, pixel, 0)], images.columns)};
}

#if !BACKWARD
// A thread owns its share of one pixel's channels, in vectors of WIDTH. It loads kBatch of those before it uses any, so
// that enough loads are in flight.
extern "C" __global__ void __launch_bounds__(256, kBlocks)
warp_forward(const T* __restrict__ x, const FlowElement* __restrict__ flow, T* __restrict__ y, Blend<T> blend,
             const __grid_constant__ Images images) {
    const Place at(images);
    const bool live = at.y < images.rows && at.x < images.columns;
    const Offset pixel = live ? Offset(at.y) * images.columns + at.x : 0;
    const Taps taps = taps_of(images, at, flow, pixel);
    const bool is_interior = __all_sync(~0u, !live || (taps.inside(0) && taps.inside(3)));
    if (!live) return;
    const int stride = images.sharers() * WIDTH;
    const int end = FEW_CHANNELS ? FEW_CHANNELS : min(at.first_channel + images.channels_each, images.channels);
    int channel = at.first_channel + at.lane * WIDTH;
    const Offset step = stride * images.channel_stride();
    x += at.start(images) + channel * images.channel_stride();
    y += at.start(images) + (channel * images.channel_stride() + pixel * images.pixel_stride());

    const auto write = [&](const Bits<T, WIDTH> (&loaded)[4]) {
        Accumulator sums[WIDTH] = {}, values[WIDTH];
#pragma unroll
        for (int n = 0; n < 4; n++) {
            widen<T, WIDTH>(loaded[n], values);
            for (int i = 0; i < WIDTH; i++) sums[i] += taps.weight(n) * values[i];
        }
        blend.write<WIDTH>(y, sums);
        y += step;
    };

    // Away from the edges no load needs a test, so the loop over whole batches is compiled twice.
    const auto in_batches = [&](auto is_wanted) {
        const T *above = x + taps.offset(0), *below = x + taps.offset(2);
#pragma unroll 1
        for (; channel + (kBatch - 1) * stride < end; channel += kBatch * stride, x += kBatch * step) {
            Bits<T, WIDTH> loaded[kBatch][4];
#pragma unroll
            for (int b = 0; b < kBatch; b++, above += step, below += step)
#pragma unroll
                for (int n = 0; n < 4; n++)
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
        Bits<T, WIDTH> loaded[4];
#pragma unroll
        for (int n = 0; n < 4; n++) loaded[n] = load_input<WIDTH>(x + taps.offset(n), taps.inside(n));
        write(loaded);
    }
}
#else
// A thread owns its share of one pixel's channels. `lanes` is a power of two up to 32. `sums` is dx, which starts at 0.
// Without WANTS_DX or WANTS_DFLOW, that gradient's pointer is null, and the compiler drops the work that only it needs.
//
// Atomics are what takes the time. In smooth flow a pixel's right taps are the next pixel's left ones, so those are
// added up first. With FEW_CHANNELS, the left taps then pass through shared memory, so that adjacent threads add to
// adjacent elements.
extern "C" __global__ void __launch_bounds__(256, kBlocks)
warp_backward(const T* __restrict__ dy, const T* __restrict__ x, const FlowElement* __restrict__ flow,
              Accumulator* __restrict__ sums, FlowElement* __restrict__ dflow, const __grid_constant__ Images images) {
    const Place at(images);
    const int lanes = images.sharers(), lane = threadIdx.x % 32;
    const bool live = at.y < images.rows && at.x < images.columns;
    const Offset pixel = live ? Offset(at.y) * images.columns + at.x : 0;
    const Taps taps = taps_of(images, at, flow, pixel);
    const auto from_left = [&](auto value) { return __shfl_up_sync(~0u, value, lanes % 32); };
    const int row_before = from_left(taps.down.first), column_before = from_left(taps.across.first);
    const bool takes = live && lane >= lanes && row_before == taps.down.first && column_before + 1 == taps.across.first;
    const bool gives = __shfl_down_sync(~0u, int(takes), lanes % 32) && lane + lanes < 32;

    constexpr int kStaged = FEW_CHANNELS > 1 ? FEW_CHANNELS : 1;
    __shared__ Accumulator staged[2][256 * kStaged];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;

    Share du = 0, dv = 0;
    long long channel = at.start(images) + at.lane * images.channel_stride();
#pragma unroll 1
    for (int first = 0; first < images.channels; first += lanes, channel += lanes * images.channel_stride()) {
        const bool wanted = live && first + at.lane < images.channels;
        Accumulator gradient, values[4], parts[4];
        widen<T, 1>(load_input<1>(dy + channel + pixel * images.pixel_stride(), wanted), &gradient);
#pragma unroll
        for (int n = 0; n < 4; n++) {
            widen<T, 1>(load_input<1>(x + channel + taps.offset(n), wanted && taps.inside(n)), values + n);
            parts[n] = taps.weight(n) * gradient;
        }
        const auto rise = [&](int from, int to) { return Share(values[to]) - Share(values[from]); };
        du += gradient * ((1 - taps.down.share) * rise(0, 1) + taps.down.share * rise(2, 3));
        dv += gradient * ((1 - taps.across.share) * rise(0, 2) + taps.across.share * rise(1, 3));
#pragma unroll
        for (int n = 0; WANTS_DX && n < 4; n += 2)
            if (const Accumulator given = from_left(parts[n + 1]); takes) parts[n] += given;
#pragma unroll
        for (int n = 0; WANTS_DX && n < 4; n++) {
            if (kStaged > 1 && n % 2 == 0) staged[n / 2][thread * kStaged + first] = parts[n];
            else if (wanted && taps.inside(n) && !(n % 2 && gives))
                atomicAdd(sums + channel + taps.offset(n), parts[n]);
        }
    }
    if (WANTS_DX && kStaged > 1) {
        __syncwarp();
#pragma unroll
        for (int n = 0; n < 2 * kStaged; n++) {
            const int row = n / kStaged, element = n % kStaged * 32 + lane;
            const Offset own = live && taps.inside(2 * row) ? taps.offset(2 * row) : -1;
            if (const Offset offset = __shfl_sync(~0u, own, element / kStaged); offset >= 0)
                atomicAdd(sums + at.start(images) + offset + element % kStaged,
                          staged[row][(thread - lane) * kStaged + element]);
        }
    }

#if WANTS_DFLOW
    for (int flip = lanes / 2; flip; flip /= 2) du += from_lane(du, flip), dv += from_lane(dv, flip);
    if (!live || at.lane) return;
    dflow[at.flow(images, pixel, 0)] = FlowElement(taps.across.moves ? du : 0);
    dflow[at.flow(images, pixel, 1)] = FlowElement(taps.down.moves ? dv : 0);
#endif
}

// In these two, a thread owns WIDTH adjacent elements.
extern "C" __global__ void clear_sums(Accumulator* __restrict__ sums, Index count) {
    if (const Index first = thread_index() * WIDTH; first < count) store<WIDTH>(sums + first, {});
}

extern "C" __global__ void round_sums(const Accumulator* __restrict__ sums, T* __restrict__ dx, Index count) {
    if (const Index first = thread_index() * WIDTH; first < count) {
        Accumulator values[WIDTH];
        widen<Accumulator, WIDTH>(load<WIDTH>(sums + first), values);
        store<WIDTH>(dx + first, round_to<T, WIDTH>(values));
    }
}
#endif
