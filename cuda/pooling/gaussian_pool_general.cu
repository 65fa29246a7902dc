// Separable pooling and its gradient for any window, stride and size, as one launch for each axis.
//
// The array is (outer, length, inner), and a thread owns one element of the result. The image between the two launches
// is kept in the type of the sums, so the result is still rounded once. Time is linear in the window's width.
#include "blend.cuh"
#include "index.cuh"

using Accumulator = AccumulatorOf<OUT_ELEMENT>;
enum Mode { zeros, reflect, replicate };  // MODE is one of these names.

struct TapChunk {
    Accumulator at[TAP_CHUNK];
};

// Taps reach device memory as launch arguments, which orders the copy with the stream and lets a graph capture it.
extern "C" __global__ void upload_taps(Accumulator* taps, const __grid_constant__ TapChunk chunk, Index start) {
    taps[start + threadIdx.x] = chunk.at[threadIdx.x];
}

struct Line {
    const IN_ELEMENT* first;
    const Accumulator* taps;
    Offset inner, pixels, windows, window, stride, before, after;

    __device__ Accumulator at(Offset position) const { return Accumulator(first[position * inner]); }

    __device__ Accumulator pool(Offset p) const {
        Accumulator sum = 0;
        for (Offset tap = 0; tap < window; tap++) {
            Offset i = p * stride + tap - before;
            if (i < 0 || i >= pixels) {
                if (MODE == zeros) continue;
                if (MODE == reflect && pixels > 1) {
                    const Offset period = 2 * (pixels - 1);
                    i = (i < 0 ? -i : i) % period;
                    i = min(i, period - i);
                } else {
                    i = i < 0 ? 0 : pixels - 1;
                }
            }
            sum += taps[tap] * at(i);
        }
        return sum;
    }

    // The gradient of the padded line, summed over its positions from, from + step, ... up to `last`.
    __device__ Accumulator gather(Offset from, Offset last, Offset step) const {
        Accumulator total = 0;
        for (Offset j = from; j <= last; j += step) {
            Accumulator sum = 0;
            for (Offset p = min(j / stride, windows - 1); p >= 0 && j - p * stride < window; p--)
                sum += taps[j - p * stride] * at(p);
            total += sum;
        }
        return total;
    }

    // The gradient of pixel i: that of every padded position that holds it.
    __device__ Accumulator spread(Offset i) const {
        const Offset own = i + before, last = before + pixels - 1 + after;
        if (MODE == zeros) return gather(own, own, 1);
        if (MODE == replicate || pixels == 1) return gather(i == 0 ? 0 : own, i == pixels - 1 ? last : own, 1);
        const Offset period = 2 * (pixels - 1);
        const Accumulator upright = gather(own % period, last, period);
        return i == 0 || i == pixels - 1 ? upright : upright + gather((before + period - i) % period, last, period);
    }
};

extern "C" __global__ void pool_axis(const IN_ELEMENT* __restrict__ in, OUT_ELEMENT* __restrict__ out,
                                     const Accumulator* __restrict__ taps, Blend<OUT_ELEMENT> blend, Index items,
                                     Divisor inner, Divisor out_length, Offset pixels, Offset windows, Offset window,
                                     Offset stride, Offset before, Offset after) {
    const Index item = thread_index();
    if (item >= items) return;
    Index outer = item;
    const Index channel = divmod_in_place(outer, inner), position = divmod_in_place(outer, out_length);
    const Offset step = Offset(inner.value);
    const Line line{in + outer * (BACKWARD ? windows : pixels) * step + channel,
                    taps, step, pixels, windows, window, stride, before, after};
    blend.write(out + item, BACKWARD ? line.spread(position) : line.pool(position));
}
