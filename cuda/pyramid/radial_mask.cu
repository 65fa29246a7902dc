// Scales each map of a volume by its distance from a target. The gradient is the same.
//
// A thread owns VECTORS vectors of WIDTH elements in the flat volume. A row is at least WIDTH long, so a vector lies in
// at most two rows, which may be of different maps, and in only one without WRAPS. `in` and `out` may be the same.
#include <float.h>

#include "blend.cuh"
#include "index.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;
using Side = SIDE;  // counts the rows or columns of a map

struct Mask {
    Accumulator radius_squared, inside, far, fading;  // Outside the radius, the factor is far + fading / d2.
    Divisor columns, rows;
};

// Products that are rounded before they are added, as NumPy's are, so that both agree on what is inside the radius.
__device__ __forceinline__ float square(float value) { return __fmul_rn(value, value); }
__device__ __forceinline__ double square(double value) { return __dmul_rn(value, value); }

__device__ __forceinline__ double reciprocal(double value) { return 1 / value; }
__device__ __forceinline__ float reciprocal(float value) {
    value = fmax(value, FLT_MIN);
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return 1 / value;
#endif
}

struct MapRow {
    Accumulator first_x, target_x, dy_squared, inside;  // `first_x` is the vector's, counted in this row
};

template <int N>
__device__ __forceinline__ void mask_vector(Bits<T, N> bits, Index first, const float* targets, T* out,
                                            const Blend<T>& blend, const Mask& mask) {
    const auto row_of = [&](Index patch, Side y, Side x) {
        const Accumulator target_x = __ldg(targets + 2 * patch), target_y = __ldg(targets + 2 * patch + 1);
        const bool known = target_x == target_x && target_y == target_y;
        return MapRow{Accumulator(x), target_x, square(Accumulator(y) - target_y), known ? mask.inside : 1};
    };
    Index patch = first;
    const Side columns = mask.columns.value;
    const Side x = divmod_in_place(patch, mask.columns), y = divmod_in_place(patch, mask.rows);
    const bool wraps = x + N > columns, leaves_map = wraps && y + 1 == Side(mask.rows.value);
    const MapRow here = row_of(patch, y, x), next = row_of(patch + leaves_map, leaves_map ? 0 : y + 1, x - columns);

    Accumulator values[N];
    widen<T, N>(bits, values);
#pragma unroll
    for (int i = 0; i < N; i++) {
        const MapRow row = WRAPS && i > 0 && i >= columns - x ? next : here;
        const Accumulator d2 = square(row.first_x + i - row.target_x) + row.dy_squared;
        const Accumulator outside = mask.far + mask.fading * reciprocal(d2);
        values[i] *= d2 > mask.radius_squared ? outside : row.inside;
    }
    blend.write<N>(out + first, values);
}

extern "C" __global__ void radial_mask(const T* in, const float* __restrict__ targets, T* out, Blend<T> blend,
                                       Index count, const Mask mask) {
    const Index first = (Index(blockIdx.x) * VECTORS * blockDim.x + threadIdx.x) * WIDTH;
    const unsigned step = blockDim.x * WIDTH;
    Bits<T, WIDTH> fetched[VECTORS] = {};
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
        if (first + v * step + WIDTH <= count) fetched[v] = load<WIDTH>(in + first + v * step);
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
        if (first + v * step + WIDTH <= count)
            mask_vector<WIDTH>(fetched[v], first + v * step, targets, out, blend, mask);

    if (const Index ragged = count / WIDTH * WIDTH + threadIdx.x; blockIdx.x == 0 && ragged < count)
        mask_vector<1>(load<1>(in + ragged), ragged, targets, out, blend, mask);
}
