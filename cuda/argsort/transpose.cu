// Turns (matrices, rows, columns) into (matrices, columns, rows), so that any axis can be sorted as the last.
//
// A block passes a tile of ITEMS * THREADS elements through shared memory. Its three extents are powers of two that the
// plan fits to the shape, so both sides are accessed in long runs even if one axis is short. Indices widen on the way.
#include "blend.cuh"
#include "divide.cuh"

using In = IN_ELEMENT;
using Out = OUT_ELEMENT;

struct Transposition {
    size_t matrices, rows, columns;
    unsigned row_bits, column_bits;  // log2 of a tile's extents
    unsigned pitch;                  // of a tile's row in shared memory
    Divisor tiles_down, tiles_across;
};

extern "C" __global__ void __launch_bounds__(THREADS)
transpose(const In* __restrict__ in, Out* __restrict__ out, Blend<Out> blend, const Transposition t) {
    extern __shared__ uint4 shared_memory[];
    In* const tile = reinterpret_cast<In*>(shared_memory);
    const unsigned matrix_bits = t.row_bits + t.column_bits;
    const unsigned row_mask = (1u << t.row_bits) - 1, column_mask = (1u << t.column_bits) - 1;

    unsigned block = blockIdx.x;
    const size_t left = size_t(divmod_in_place(block, t.tiles_across)) << t.column_bits;
    const size_t top = size_t(divmod_in_place(block, t.tiles_down)) << t.row_bits;
    const size_t first = size_t(block) * (ITEMS * THREADS >> matrix_bits), area = t.rows * t.columns;
    const unsigned matrices = min(t.matrices - first, size_t(ITEMS * THREADS));
    const unsigned rows = min(t.rows - top, size_t(ITEMS * THREADS));
    const unsigned columns = min(t.columns - left, size_t(ITEMS * THREADS));
    in += first * area + top * t.columns + left, out += first * area + left * t.rows + top;

    In items[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const unsigned item = i * THREADS + threadIdx.x;
        const unsigned matrix = item >> matrix_bits, row = item >> t.column_bits & row_mask, column = item & column_mask;
        const bool is_real = matrix < matrices && row < rows && column < columns;
        items[i] = is_real ? in[matrix * area + row * t.columns + column] : In();
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const unsigned item = i * THREADS + threadIdx.x;
        tile[(item >> t.column_bits) * t.pitch + (item & column_mask)] = items[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const unsigned item = i * THREADS + threadIdx.x;
        const unsigned matrix = item >> matrix_bits, column = item >> t.row_bits & column_mask, row = item & row_mask;
        if (matrix >= matrices || row >= rows || column >= columns) continue;
        const In element = tile[((matrix << t.row_bits) + row) * t.pitch + column];
        Out* const to = out + matrix * area + column * t.rows + row;
#if BLEND
        blend.write(to, AccumulatorOf<Out>(element));
#else
        *to = element;
#endif
    }
}
