// Separable pooling and its gradient for windows too wide for gaussian_pool.cu, as two 1-D filters (filter.cuh).
//
// A thread makes a long run of results, so each element that it loads feeds many sums, and the weights are operands
// straight from the launch's arguments. Padding is applied as elements are loaded. Backward there is only zero padding:
// the plan spreads onto the padded image, and fold_padding adds that up.
#include "blend.cuh"
#include "filter.cuh"
#include "index.cuh"

using In = IN_ELEMENT;
using Out = OUT_ELEMENT;
using Accumulator = AccumulatorOf<Out>;
using Y = Axis<BACKWARD, WINDOW_Y, STRIDE_Y, PAD_Y, EDGE_Y, REACH_Y, RUN_Y>;
enum Mode { zeros, reflect, replicate };  // MODE is one of these names.

constexpr int kAhead = 16;  // loads in flight

// Returns the pixel that a position repeats. Padding is shorter than the axis, and what lies beyond it is never used.
__device__ __forceinline__ int pixel_at(int position, int pixels) {
    if (MODE == reflect) position = min(abs(position), 2 * (pixels - 1) - abs(position));
    return MODE == zeros ? position : min(max(position, 0), pixels - 1);
}

// Filters one run down a column of `rows` elements, `step` apart, and calls finish(n, sum) for each result.
template <class Finish>
__device__ __forceinline__ void filter_down(const In* column, bool is_real, int rows, int step, int run,
                                            const Weights<Y, Accumulator>& weights, Finish finish) {
    Filter<Y, Accumulator, 1> filter{weights, 0};
    pipeline<Y::inputs, kAhead>(
        [&](int m) {
            const int row = pixel_at(run * Y::input_step - Y::behind + m, rows);
            return load_input<1>(column + (long long)row * step, MODE != zeros || (is_real && unsigned(row) < rows));
        },
        [&](int m, Bits<In, 1> bits) {
            const Accumulator input = Accumulator(reinterpret<In>(bits));
            filter.feed(m, &input, [&](int n, const Accumulator* sum) { finish(n, *sum); });
        });
}

#if !FUSED

// Filters the middle axis of (outer, rows, inner). A thread owns one run of one column.
extern "C" __global__ void __launch_bounds__(128)
pool_columns(const In* __restrict__ in, Out* __restrict__ out, Blend<Out> blend,
             const __grid_constant__ Weights<Y, Accumulator> down, Index items, int in_rows, int out_rows,
             Divisor inner, Divisor runs) {
    Index outer = thread_index();
    if (outer >= items) return;
    const int column = divmod_in_place(outer, inner), run = divmod_in_place(outer, runs), step = inner.value;
    out += (size_t(outer) * out_rows + run * Y::outputs) * step + column;
    filter_down(in + size_t(outer) * in_rows * step + column, true, in_rows, step, run, down,
                [&](int n, Accumulator sum) {
                    if (run * Y::outputs + n < out_rows) blend.write(advance(out, n, step), sum);
                });
}

#else

using X = Axis<BACKWARD, WINDOW_X, STRIDE_X, PAD_X, EDGE_X, REACH_X, RUN_X>;

struct Geometry {
    int in_rows, in_columns, out_rows, out_columns;
    int strip_runs;  // across a tile
    int pitch;       // of a row in shared memory, which is odd so that a column lies in all the banks
    Divisor strips;  // across the image
    Divisor bands;   // down it
};

// For INNER channels, which are few. A block owns one run of rows in one strip of columns, and passes it through shared
// memory twice: a thread filters a column down, then one run of a row across, and then writes a column out.
extern "C" __global__ void __launch_bounds__(512, sizeof(Accumulator) == 4 ? 2 : 1)
pool_fused(const In* __restrict__ in, Out* __restrict__ out, Blend<Out> blend,
           const __grid_constant__ Weights<Y, Accumulator> down, const __grid_constant__ Weights<X, Accumulator> across,
           const Geometry g) {
    extern __shared__ uint4 shared_memory[];
    Accumulator* const tile = reinterpret_cast<Accumulator*>(shared_memory);
    unsigned image = blockIdx.x;
    const int first_run = divmod_in_place(image, g.strips) * g.strip_runs, band = divmod_in_place(image, g.bands);

    if (threadIdx.x < ((g.strip_runs - 1) * X::input_step + X::inputs) * INNER) {
        const int column = pixel_at(first_run * X::input_step - X::behind + int(threadIdx.x / INNER), g.in_columns);
        const int length = g.in_columns * INNER;
        filter_down(in + size_t(image) * g.in_rows * length + column * INNER + threadIdx.x % INNER,
                    unsigned(column) < g.in_columns, g.in_rows, length, band, down,
                    [&](int n, Accumulator sum) { tile[n * g.pitch + threadIdx.x] = sum; });
    }
    __syncthreads();

    const int run = threadIdx.x / Y::outputs / INNER;
    Accumulator* const row = tile + threadIdx.x % Y::outputs * g.pitch + threadIdx.x / Y::outputs % INNER;
    Filter<X, Accumulator, 1> filter{across, 0};
    if (run < g.strip_runs) {
#pragma unroll
        for (int m = 0; m < X::inputs; m++) {
            const Accumulator input = row[(run * X::input_step + m) * INNER];
            filter.feed(m, &input, [](int, const Accumulator*) {});
        }
    }
    __syncthreads();
    if (run < g.strip_runs) {
#pragma unroll
        for (int n = 0; n < X::outputs; n++) row[(run * X::outputs + n) * INNER] = filter.sums[n][0];
    }
    __syncthreads();

    const int length = g.out_columns * INNER, element = first_run * X::outputs * INNER + threadIdx.x;
    if (threadIdx.x >= g.strip_runs * X::outputs * INNER || element >= length) return;
    out += (size_t(image) * g.out_rows + band * Y::outputs) * length + element;
#pragma unroll
    for (int n = 0; n < Y::outputs; n++)
        if (band * Y::outputs + n < g.out_rows) blend.write(advance(out, n, length), tile[n * g.pitch + threadIdx.x]);
}

#endif
