// Nearest-neighbour upsampling of (outer, planes, rows, columns, inner) arrays, and its gradient.
//
// Each row of the small side makes SCALE_Y adjacent rows in each of SCALE_Z planes of the big side, so rows are
// numbered through the whole array. A row is `columns * inner` elements long. A thread owns one vector of the result's
// rows, for ROWS rows of the small side: stores are then whole and adjacent, and several loads are in flight.
#include "blend.cuh"
#include "index.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;

// Returns the row of the big side that is one of the copies of `row`. A plane of the small side has `plane_rows`.
__device__ __forceinline__ Index copy_of(Index row, Index copy, const Divisor& plane_rows) {
    if (SCALE_Z == 1) return row * SCALE_Y + copy;
    const Index further_planes = divide(row, plane_rows) * (SCALE_Z - 1) + copy / SCALE_Y;
    return (row + further_planes * Index(plane_rows.value)) * SCALE_Y + copy % SCALE_Y;
}
constexpr Index kCopies = Index(SCALE_Z) * SCALE_Y;

#if !BACKWARD

// A thread's WIDTH elements come from loads of PIECE elements, each element used REPEAT times in a row.
constexpr int kPieces = WIDTH / (PIECE * REPEAT);

// Without BLEND this only copies, and T is an unsigned integer of the elements' size.
extern "C" __global__ void upsample_forward(const T* __restrict__ small, T* __restrict__ big, Blend<T> blend,
                                            Index items, Index rows, Index length, Divisor vectors, Divisor inner,
                                            Divisor plane_rows) {
    Index item = thread_index();
    if (item >= items) return;
    const Index origin = divmod_in_place(item, vectors) * WIDTH, first_row = item * ROWS;

    Values<Bits<T, PIECE>, kPieces> fetched[ROWS];
#pragma unroll
    for (int piece = 0; piece < kPieces; piece++) {
        Index column = origin + piece * PIECE * REPEAT;
        const Index channel = FLAT ? 0 : divmod_in_place(column, inner);
        const Index source = column / SCALE_X * (FLAT ? 1 : Index(inner.value)) + channel;
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            fetched[r].at[piece] = load_input<PIECE>(small + ((first_row + r) * length + source), first_row + r < rows);
    }

#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        if (first_row + r >= rows) return;
        const auto distinct = reinterpret<Values<T, WIDTH / REPEAT>>(fetched[r]);
        Values<T, WIDTH> repeated;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) repeated.at[i] = distinct.at[i / REPEAT];
        const auto bits = reinterpret<Bits<T, WIDTH>>(repeated);
#pragma unroll 4
        for (Index copy = 0; copy < kCopies; copy++) {
            T* const to = big + (copy_of(first_row + r, copy, plane_rows) * length * SCALE_X + origin);
#if BLEND
            Accumulator values[WIDTH];
            widen<T, WIDTH>(bits, values);
            blend.write<WIDTH>(to, values);
#else
            store<WIDTH>(to, bits);
#endif
        }
    }
}

#else

// Adds one row of the blocks under a thread's WIDTH results, which it reads PIECE elements at a time.
__device__ __forceinline__ void add_row(const T* from, Index inner, bool wanted, Accumulator* sums) {
    Accumulator row[WIDTH] = {}, values[PIECE];
#if FLAT  // The blocks lie side by side.
#pragma unroll
    for (int start = 0; start < WIDTH * SCALE_X; start += PIECE) {
        widen<T, PIECE>(load_input<PIECE>(from + start, wanted), values);
#pragma unroll
        for (int i = 0; i < PIECE; i++) row[(start + i) / SCALE_X] += values[i];
    }
#else  // The results are adjacent channels, and PIECE is WIDTH.
#pragma unroll 8
    for (Index x = 0; x < SCALE_X; x++) {
        widen<T, PIECE>(load_input<PIECE>(from + x * inner, wanted), values);
#pragma unroll
        for (int i = 0; i < WIDTH; i++) row[i] += values[i];
    }
#endif
#pragma unroll
    for (int i = 0; i < WIDTH; i++) sums[i] += row[i];
}

extern "C" __global__ void upsample_backward(const T* __restrict__ big, T* __restrict__ small, Blend<T> blend,
                                             Index items, Index rows, Index length, Divisor vectors, Divisor inner,
                                             Divisor plane_rows) {
    Index item = thread_index();
    if (item >= items) return;
    const Index origin = divmod_in_place(item, vectors) * WIDTH, first_row = item * ROWS;
    Index column = origin;
    const Index step = FLAT ? 1 : Index(inner.value), channel = FLAT ? 0 : divmod_in_place(column, inner);
    const Index source = column * SCALE_X * step + channel;

    Accumulator sums[ROWS][WIDTH] = {};
#pragma unroll 4
    for (Index copy = 0; copy < kCopies; copy++) {
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            add_row(big + (copy_of(first_row + r, copy, plane_rows) * length * SCALE_X + source), step,
                    first_row + r < rows, sums[r]);
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++)
        if (first_row + r < rows)
            blend.write<WIDTH>(small + ((first_row + r) * length + origin), sums[r]);
}

#endif
