// The gradient of ChannelMaxPool. Nearly all of it is zero, so one kernel clears it and another writes the winners.
// Blending must round once, and so visits every element instead.
#include "blend.cuh"
#include "staging.cuh"
#include "windows.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;

// Sums `dy` over the windows of one image that chose element `index`, always in the same order.
__device__ __forceinline__ Accumulator gradient_at(const T* dy, const GIVEN_INDEX* indices, const Windows& w,
                                                   Index image, Index index) {
    Index rest = index;
    const Index x = divmod_in_place(rest, w.columns), y = divmod_in_place(rest, w.rows);
    const auto first = [&](Index at) { return at < w.size.value ? 0 : divide(at - w.size.value, w.stride) + 1; };
    const Index bottom = min(divide(y, w.stride) + 1, w.cell_rows.value);
    const Index right = min(divide(x, w.stride) + 1, w.cell_columns.value);
    Accumulator sum = 0;
    for (Index row = first(y); row < bottom; row++) {
        const Index line = (image * w.cell_rows.value + row) * w.cell_columns.value;
        for (Index cell = line + first(x); cell < line + right; cell++)
            if (Index(indices[cell]) == index) sum += Accumulator(dy[cell]);
    }
    return sum;
}

// A block owns `each` elements.
extern "C" __global__ void clear_gradient(T* dx, Index count, int each) {
    const Index first = Index(blockIdx.x) * each;
    const Staging<T> range(nullptr, dx + first, 0, min(Index(each), count - first));
    range.cover([&](int i, auto width) { store_global<decltype(width)::value>(range.global + i, {}); });
}

// A thread owns one cell. Windows that share a winner all write the same sum.
extern "C" __global__ void write_winners(const T* __restrict__ dy, const GIVEN_INDEX* __restrict__ indices, T* dx,
                                         Index cells, const __grid_constant__ Windows w) {
    const Index cell = thread_index();
    if (cell >= cells || !w.hold(indices[cell], cell)) return;
    const Index image = divide(divide(cell, w.cell_columns), w.cell_rows), index = indices[cell];
    dx[image * w.channels.value * w.plane() + index] = T(gradient_at(dy, indices, w, image, index));
}

// A block owns `each` elements, and a thread one vector at a time.
extern "C" __global__ void blend_gradient(const T* __restrict__ dy, const GIVEN_INDEX* __restrict__ indices, T* dx,
                                          Blend<T> blend, Index count, int each, const __grid_constant__ Windows w,
                                          const Divisor image_size) {
    const Index first = Index(blockIdx.x) * each;
    const Staging<T> range(nullptr, dx + first, 0, min(Index(each), count - first));
    range.cover([&](int i, auto width) {
        constexpr int n = decltype(width)::value;
        Accumulator sums[n];
#pragma unroll
        for (int e = 0; e < n; e++) {
            Index image = range.global + i + e - dx;
            const Index index = divmod_in_place(image, image_size);
            sums[e] = gradient_at(dy, indices, w, image, index);
        }
        store_global<n>(range.global + i, blend.mix<n>(range.global + i, sums));
    });
}
