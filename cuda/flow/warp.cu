// Samples images bilinearly at each pixel plus its flow, and the gradients of that.
//
// A pixel's channels are shared out among `lanes` adjacent threads. In NCHW that is one thread, and the warp runs along
// a row. In NHWC it is as many as keep the warp's accesses adjacent.
#include <math.h>

#include "blend.cuh"
#include "index.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;

// Strides are in elements.
struct Images {
    int rows, columns, channels;
    Offset pixel_stride, channel_stride, flow_pixel_stride, flow_channel_stride;
    int channels_each;  // for a block
    Divisor lanes, tiles_across, tiles_down, channel_parts;
};

// Where a thread works.
struct Place {
    long long image;
    int y, x, lane, first_channel;

    __device__ __forceinline__ Place(const Images& images, int rows_each) {
        unsigned block = blockIdx.x;
        Index across = Index(divmod_in_place(block, images.tiles_across)) * blockDim.x + threadIdx.x;
        y = (divmod_in_place(block, images.tiles_down) * blockDim.y + threadIdx.y) * rows_each;
        first_channel = divmod_in_place(block, images.channel_parts) * images.channels_each;
        lane = divmod_in_place(across, images.lanes), x = across, image = block;
    }
};

// Along one axis: the first of two pixels, the second one's share, and whether that share follows the flow.
struct Step {
    int first;
    Accumulator share;
    bool moves;

    // The fraction comes from the flow alone, so it is as exact in a large image as in a small one.
    __device__ __forceinline__ Step(int start, float flow, int count) {
        const float kept = fminf(fmaxf(flow, -0x1p30f), 0x1p30f), whole = floorf(kept);  // NaN becomes the least.
        first = start + int(whole), share = Accumulator(kept) - whole, moves = true;
        if (REPLICATE && (first < 0 || (first == 0 && share == 0))) first = 0, share = 0, moves = false;
        if (REPLICATE && first >= count - 1) first = count - 1, share = 0, moves = false;
    }
};

// The four pixels around a point. Tap n is below if n & 2, and to the right if n & 1.
struct Taps {
    Offset first;
    bool inside[4];
    Accumulator weights[4];

    Taps() = default;
    __device__ __forceinline__ Taps(const Images& images, const Step& down, const Step& across, bool wanted) {
        bool any = false;
#pragma unroll
        for (int n = 0; n < 4; n++) {
            inside[n] = wanted && unsigned(down.first + n / 2) < images.rows && unsigned(across.first + n % 2) < images.columns;
            weights[n] = (n / 2 ? down.share : 1 - down.share) * (n % 2 ? across.share : 1 - across.share);
            any |= inside[n];
        }
        first = any ? (Offset(down.first) * images.columns + across.first) * images.pixel_stride : 0;
    }

    __device__ __forceinline__ Offset offset(const Images& images, int n) const {
        return first + (n / 2 * images.columns + n % 2) * images.pixel_stride;
    }
};

__device__ __forceinline__ long long image_size(const Images& images, int channels) {
    return (long long)images.rows * images.columns * channels;
}

#if !BACKWARD
// A thread owns ROWS pixels, one above another, and its share of their channels in vectors of WIDTH. It loads BATCH
// vectors of each before it uses any, so that enough loads are in flight.
extern "C" __global__ void __launch_bounds__(256)
warp_forward(const T* __restrict__ x, const float* __restrict__ flow, T* __restrict__ y, Blend<T> blend, const Images images) {
    const Place at(images, ROWS);
    if (at.x >= images.columns || at.y >= images.rows) return;
    x += at.image * image_size(images, images.channels), y += at.image * image_size(images, images.channels);
    flow += at.image * image_size(images, 2);
    Taps taps[ROWS];
    Offset pixels[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        const int row = min(at.y + r, images.rows - 1);
        pixels[r] = Offset(row) * images.columns + at.x;
        const float* const motion = flow + pixels[r] * images.flow_pixel_stride;
        taps[r] = Taps(images, Step(row, motion[images.flow_channel_stride], images.rows), Step(at.x, motion[0], images.columns), true);
    }

    const int stride = images.lanes.value * WIDTH, end = min(at.first_channel + images.channels_each, images.channels);
#pragma unroll 1
    for (int first = at.first_channel + at.lane * WIDTH; first < end; first += BATCH * stride) {
        Bits<T, WIDTH> loaded[BATCH][ROWS][4];
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            const T* const channel = x + min(first + b * stride, end - WIDTH) * images.channel_stride;
#pragma unroll
            for (int n = 0; n < 4 * ROWS; n++)
                loaded[b][n / 4][n % 4] = load_input<WIDTH>(channel + taps[n / 4].offset(images, n % 4), taps[n / 4].inside[n % 4]);
        }
#pragma unroll
        for (int b = 0; b < BATCH; b++)
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
                Accumulator sums[WIDTH] = {}, values[WIDTH];
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    widen<T, WIDTH>(loaded[b][r][n], values);
                    for (int i = 0; i < WIDTH; i++) sums[i] += taps[r].weights[n] * values[i];
                }
                if (first + b * stride < end && at.y + r < images.rows)
                    blend.write<WIDTH>(y + ((first + b * stride) * images.channel_stride + pixels[r] * images.pixel_stride), sums);
            }
    }
}
#else
// A thread owns ROWS pixels, one above another, and its share of their channels. `lanes` is a power of two up to 32.
// `sums` is dx, which starts at 0 and is built with atomics.
//
// Atomics are what takes the time. In smooth flow a pixel's right taps are the next pixel's left ones, and its lower
// taps are the upper ones of the pixel below, so those are added up first.
extern "C" __global__ void __launch_bounds__(256)
warp_backward(const T* __restrict__ dy, const T* __restrict__ x, const float* __restrict__ flow,
              Accumulator* __restrict__ sums, float* __restrict__ dflow, const Images images) {
    const Place at(images, ROWS);
    const int lanes = images.lanes.value, lane = threadIdx.x % 32;
    const long long start = at.image * image_size(images, images.channels);
    dy += start, x += start, sums += start;
    flow += at.image * image_size(images, 2), dflow += at.image * image_size(images, 2);

    Taps taps[ROWS];
    Offset pixels[ROWS];
    Accumulator down_shares[ROWS], across_shares[ROWS], du[ROWS] = {}, dv[ROWS] = {};
    bool live[ROWS], moves[ROWS][2], gives_right[ROWS], takes_left[ROWS], gives_down[ROWS] = {};
    int last_row = 0, last_column = 0;
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        live[r] = at.y + r < images.rows && at.x < images.columns;
        pixels[r] = live[r] ? Offset(at.y + r) * images.columns + at.x : 0;
        const float* const motion = flow + pixels[r] * images.flow_pixel_stride;
        const Step down(at.y + r, motion[images.flow_channel_stride], images.rows), across(at.x, motion[0], images.columns);
        taps[r] = Taps(images, down, across, live[r]);
        down_shares[r] = down.share, across_shares[r] = across.share, moves[r][0] = across.moves, moves[r][1] = down.moves;

        const int row_before = __shfl_up_sync(~0u, down.first, lanes % 32), column_before = __shfl_up_sync(~0u, across.first, lanes % 32);
        takes_left[r] = live[r] && lane >= lanes && row_before == down.first && column_before + 1 == across.first;
        gives_right[r] = __shfl_down_sync(~0u, takes_left[r], lanes % 32) && lane + lanes < 32;
        if (r > 0) gives_down[r - 1] = live[r] && last_row + 1 == down.first && last_column == across.first;
        last_row = down.first, last_column = across.first;
    }

#pragma unroll 2
    for (int first = 0; first < images.channels; first += lanes) {
        const bool has_channel = first + at.lane < images.channels;
        const Offset channel = (has_channel ? first + at.lane : 0) * images.channel_stride;
        Accumulator parts[ROWS][4];
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            Accumulator gradient, values[4];
            widen<T, 1>(load_input<1>(dy + (channel + pixels[r] * images.pixel_stride), live[r] && has_channel), &gradient);
#pragma unroll
            for (int n = 0; n < 4; n++) {
                widen<T, 1>(load_input<1>(x + (channel + taps[r].offset(images, n)), taps[r].inside[n] && has_channel), values + n);
                parts[r][n] = taps[r].weights[n] * gradient;
            }
            du[r] += gradient * ((1 - down_shares[r]) * (values[1] - values[0]) + down_shares[r] * (values[3] - values[2]));
            dv[r] += gradient * ((1 - across_shares[r]) * (values[2] - values[0]) + across_shares[r] * (values[3] - values[1]));
        }
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
#pragma unroll
            for (int n = 0; n < 4; n += 2) {
                if (n == 2 && r + 1 < ROWS && gives_down[r]) {
                    parts[r + 1][0] += parts[r][2], parts[r + 1][1] += parts[r][3];
                    parts[r][2] = parts[r][3] = 0;
                }
                const Accumulator from_left = __shfl_up_sync(~0u, parts[r][n + 1], lanes % 32);
                if (takes_left[r]) parts[r][n] += from_left;
                if (gives_right[r]) parts[r][n + 1] = 0;
            }
#pragma unroll
            for (int n = 0; n < 4; n++)
                if (has_channel && taps[r].inside[n] && parts[r][n] != 0) atomicAdd(sums + (channel + taps[r].offset(images, n)), parts[r][n]);
        }
    }

#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        for (int flip = lanes / 2; flip; flip /= 2) du[r] += from_lane(du[r], flip), dv[r] += from_lane(dv[r], flip);
        if (!live[r] || at.lane) continue;
        float* const out = dflow + pixels[r] * images.flow_pixel_stride;
        out[0] = moves[r][0] ? du[r] : 0, out[images.flow_channel_stride] = moves[r][1] ? dv[r] : 0;
    }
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
