// Nearest-neighbour enlargement of (outer, rows, columns, inner) images to any sides, and its gradient.
//
// A piece is PIECE adjacent channels, which move in one access. `inner` and lengths count pieces.
#include "elements.cuh"
#include "index.cuh"

using T = ELEMENT;

struct Side {
    STEP step;  // in the small image, for each pixel of the big one
    float inverse;
    int small, big;

    // The rounding here is PyTorch's, on which some indices depend.
    __device__ __forceinline__ int unclamped_source(int d) const { return float((d + STEP(CENTRED) / 2) * step); }
    __device__ __forceinline__ int source(int d) const { return min(unclamped_source(d), small - 1); }

    // Returns the first pixel of the big side whose source is at least i. The estimate can be off by one.
    __device__ __forceinline__ int first_copy(int i) const {
        int d = __float2int_ru(i * inverse - CENTRED * 0.5f);
        d += (unclamped_source(d) < i) - (d > 0 && unclamped_source(d - 1) >= i);
        return i < small ? min(d, big) : big;
    }
};

#if !BACKWARD

// The result is one flat array, so stores are whole vectors of WIDTH pieces whatever the sides. A vector spans at most
// two rows. After `period` rows, which are `period_vectors` long, vectors start in the same columns again. A thread owns
// one vector in each of VECTORS periods, so it finds their columns' sources once.
// INNER is 0 unless the count of pieces in a pixel is compiled in.
extern "C" __global__ void __launch_bounds__(THREADS)
enlarge(const T* __restrict__ small, T* __restrict__ big, Index all_rows, unsigned period, Divisor period_vectors,
        Side down, Side across, Divisor length, Divisor rows, Divisor inner) {
    const int depth = INNER ? INNER : inner.value;
    const auto source_of_row = [&](Index row) {
        Index image = min(row, all_rows - 1);
        const int source = down.source(divmod_in_place(image, rows));
        return (image * down.small + source) * (across.small * depth);
    };

    const auto [group, vector] = divmod(thread_index(), period_vectors);
    const auto [row_in_period, first_piece] = divmod(vector * WIDTH, length);
    const Index first_row = group * VECTORS * period + row_in_period;
    const unsigned start = first_piece, in_own_row = unsigned(length.value) - start;
    Index own_rows[VECTORS], next_rows[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        own_rows[v] = source_of_row(first_row + v * period);
        next_rows[v] = source_of_row(first_row + v * period + 1);
    }

    Values<Bits<T, PIECE>, WIDTH> vectors[VECTORS];
#pragma unroll
    for (int i = 0; i < WIDTH; i++) {
        const bool is_next = SPANS_ROWS && i > 0 && i >= in_own_row;
        const unsigned place = is_next ? i - in_own_row : start + i;
        const unsigned column = INNER ? place / max(INNER, 1) : divide(place, inner);
        const unsigned from = across.source(column) * depth + place - column * depth;
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
            vectors[v].at[i] = load_input<PIECE>(small + size_t((is_next ? next_rows : own_rows)[v] + from) * PIECE);
    }
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
        const Index row = first_row + v * period;
        T* const to = big + (size_t(row) * unsigned(length.value) + start) * PIECE;
        if (row + (SPANS_ROWS && in_own_row < WIDTH) < all_rows) {
            store_global<WIDTH * PIECE>(to, reinterpret<Bits<T, WIDTH * PIECE>>(vectors[v]));
        } else if (SPANS_ROWS && row < all_rows) {
#pragma unroll
            for (int i = 0; i < WIDTH - 1; i++)
                if (i < in_own_row) store<PIECE>(to + i * PIECE, vectors[v].at[i]);
        }
    }
}

#else

// A thread owns one piece of one column in `band_rows` rows of the small side, and does so in IMAGES images, which share
// the work of finding the copies. It walks down those copies, ROWS rows of the big side at a time. No pixel has more than
// MOST_X copies in a row, which lets all those loads overlap. Where that is 0, it loops.
extern "C" __global__ void __launch_bounds__(THREADS)
sum_copies(T* __restrict__ small, const T* __restrict__ big, Index items, int band_rows, Side down, Side across,
           Divisor inner, Divisor columns, Divisor bands) {
    Index group = thread_index();
    if (group >= items) return;
    const int channel = FLAT ? 0 : divmod_in_place(group, inner) * PIECE, depth = FLAT ? PIECE : inner.value * PIECE;
    const int column = divmod_in_place(group, columns);
    int row = divmod_in_place(group, bands) * band_rows;
    const int bottom = min(row + band_rows, down.small), first = down.first_copy(row), end = down.first_copy(bottom);
    const int left = across.first_copy(column), copies_across = across.first_copy(column + 1) - left;
    const int big_pitch = across.big * depth, small_pitch = across.small * depth;
    big += (size_t(group) * IMAGES * down.big + first) * big_pitch + left * depth + channel;
    small += (size_t(group) * IMAGES * down.small + row) * small_pitch + column * depth + channel;
    const auto in_image = [](auto* pointer, int image, int rows, int pitch) {
        return image ? advance(pointer, image, rows * pitch) : pointer;
    };

    using Sums = Values<AccumulatorOf<T>, IMAGES * PIECE>;
    Sums sums{};
    const auto finish_rows_above = [&](int next) {  // It loops because rounding can leave a row with no copies.
#pragma unroll 1
        for (; row < next; row++, small = advance(small, 1, small_pitch), sums = Sums{}) {
#pragma unroll
            for (int m = 0; m < IMAGES; m++)
                store<PIECE>(in_image(small, m, down.small, small_pitch), round_to<T, PIECE>(sums.at + m * PIECE));
        }
    };
#pragma unroll 1
    for (int d = first; d < end; d += ROWS) {
        Sums line_sums[ROWS] = {};
#pragma unroll
        for (int n = 0; n < ROWS; n++, big = advance(big, 1, big_pitch)) {
#pragma unroll
            for (int x = 0; x < (MOST_X ? MOST_X : copies_across); x++) {
#pragma unroll
                for (int m = 0; m < IMAGES; m++) {
                    AccumulatorOf<T> copy[PIECE], *const sum = line_sums[n].at + m * PIECE;
                    const T* const from = in_image(big, m, down.big, big_pitch) + x * depth;
                    widen<T, PIECE>(load_input<PIECE>(from, d + n < end && x < copies_across), copy);
#pragma unroll
                    for (int i = 0; i < PIECE; i++) sum[i] = x ? sum[i] + copy[i] : copy[i];
                }
            }
        }
#pragma unroll
        for (int n = 0; n < ROWS; n++) {
            finish_rows_above(min(down.unclamped_source(d + n), bottom - 1));
#pragma unroll
            for (int i = 0; i < IMAGES * PIECE; i++) sums.at[i] += line_sums[n].at[i];
        }
    }
    finish_rows_above(bottom);
}

#endif
