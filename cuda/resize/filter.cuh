// One filter of a tile: across its rows or down its columns, between global and shared memory.
#pragma once
#include "arrays.cuh"
#include "table.cuh"

constexpr int kVector = 16 / sizeof(Real);  // the values in the widest access to shared memory

// The array between the two filters keeps the COPIES images of an element side by side, as a cell, so that one access
// moves them all. Threads then access every second or fourth cell, and a gap after every eighth spreads those over all banks.
constexpr int kCell = COPIES == 3 ? 4 : COPIES;
__device__ __forceinline__ int cell_offset(int element) {
    return (kCell == kVector ? element + (element >> 3) : element) * kCell * int(sizeof(Real));
}

// A divisor for the items of one tile, which are fewer than 2^15. Making one costs less than one true division.
struct Count {
    int value;
    unsigned multiplier;

    // The numerator is a little over 2^31, so that a quotient is never too small.
    __device__ __forceinline__ explicit Count(int value) : value(value), multiplier(__fdividef(2147484672.f, max(value, 1)) + 1) {
#ifdef __CUDA_ARCH__
        asm volatile("" : "+r"(multiplier));  // nvcc would otherwise work it out again for each item.
#endif
    }

    __device__ __forceinline__ int quotient(int n) const { return __umulhi(2 * n, multiplier); }

    // Returns n % value, and leaves n / value in `n`.
    __device__ __forceinline__ int take(int& n) const {
        const int whole = n;
        n = quotient(n);
        return whole - n * value;
    }
};

// What both filters know of their block's tile.
struct Tile {
    const T* source;  // The first filter's own axis starts at 0 here, and the other at the tile's first source.
    T* result;        // at the tile's first row and column
    Real* middle;
    int middle_row, middle_plane;  // in bytes
    const Arrays& arrays;
    const Blend<T>& blend;
    const Table& depth;
    Index group;
    int planes;  // Those of a VOLUME have taps. Otherwise each is a group of images.

    __device__ __forceinline__ Index plane_offset(const Pitches& pitches, int plane, int z) const {
        return VOLUME ? arrays.first_image(group) * pitches.image + z * pitches.plane
                      : arrays.first_image(group + plane) * pitches.image;
    }
};

// The results of one filter in each plane.
struct Box {
    int rows, columns, channels;
    unsigned pitch;  // between columns in global memory, in elements. In the middle array that is `channels`.
};

// Returns its argument, which nvcc then works out once, and not again under the condition of each load.
__device__ __forceinline__ const T* settled(const T* address) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(address));
#endif
    return address;
}

// The first filter reads the source, and the second writes the result. For that one, the middle array starts at the
// source `origin` of the table's axis.
//
// A thread walks down one column of the box. At each step it has Repeats places with the same weights: in other rows if the
// filter goes Across, and otherwise in other columns. A place is Width adjacent elements of COPIES images. The taps come
// Taps at a time, and one whose weight is 0 is not read, so that a NaN there goes no further.
template <bool IsFirst, bool Across, int Width, int Repeats, int Taps>
__device__ __forceinline__ void filter(const Tile& tile, const Table& table, const Box& box, int origin) {
    constexpr int repeats_down = Across ? Repeats : 1, repeats_across = Across ? 1 : Repeats;
    constexpr int values = Width * kCell, access = values < kVector ? values : kVector;
    const Pitches& global = IsFirst ? tile.arrays.source : tile.arrays.result;

    const Count pieces(PLANAR ? 1 : box.channels / Width), lanes_across((box.columns + repeats_across - 1) / repeats_across);
    const int walks = box.rows ? pieces.value * lanes_across.value * tile.planes : 0;
    const Count lanes_down(max(min(Count(walks).quotient(blockDim.x), (box.rows + repeats_down - 1) / repeats_down), 1));
    const int gap = Across ? lanes_down.value : lanes_across.value;  // between a thread's places
    const int channels = PLANAR ? Width : box.channels;
    const Index pixel = (PLANAR ? Width : box.pitch) * Index(sizeof(T)), tap_pitch = Across ? pixel : global.row;
    const Index place_pitch = gap * (Across ? global.row : pixel);

#pragma unroll 1
    for (int item = threadIdx.x; item < walks * lanes_down.value; item += blockDim.x) {
        int plane = item;
        const int channel = PLANAR ? 0 : pieces.take(plane) * Width, column = lanes_across.take(plane);
        int row = lanes_down.take(plane);
        const Span slab = VOLUME && IsFirst ? tile.depth.spans[plane] : Span{0, 1};
        const Index in_global = tile.plane_offset(global, plane, IsFirst ? slab.first : tile.depth.results.first + plane) +
                                (IsFirst && Across ? 0 : column * pixel) + channel * Index(sizeof(T));
        const auto in_middle = [&](int y, int x) {
            return after(tile.middle, plane * tile.middle_plane + y * tile.middle_row + cell_offset(x * channels + channel));
        };
#pragma unroll 1
        do {
            // A place outside the box repeats the work of the first, and is not stored.
            const auto is_inside = [&](int r) { return r == 0 || (Across ? row + r * gap < box.rows : column + r * gap < box.columns); };
            const int j = Across ? column : row;
            const Span span = table.spans[j];
            Real sums[Repeats][Width][kCell];
#pragma unroll
            for (int n = 0; n < Repeats * values; n++) sums[n / values][n / kCell % Width][n % kCell] = kEmptySum;

#pragma unroll 1
            for (int z = 0; z < slab.count; z++) {
                const Real of_plane = VOLUME && IsFirst ? tile.depth.weight(plane, z) : 1;
                if (of_plane == 0) continue;
                int k = 0;
#pragma unroll 1
                do {
                    Real weights[Taps];
#pragma unroll
                    for (int t = 0; t < Taps; t++) weights[t] = k + t < span.count ? table.weight(j, k + t) * of_plane : 0;

                    if constexpr (IsFirst) {
                        const Index first = in_global + z * global.plane + (span.first + k) * tap_pitch + (Across ? row * global.row : 0);
                        Bits<T, Width> fetched[Repeats * COPIES][Taps];
#pragma unroll
                        for (int n = 0; n < Repeats * COPIES; n++) {
                            const Index place = first + (is_inside(n / COPIES) ? n / COPIES * place_pitch : 0);
                            const T* tap = settled(after(after(tile.source, n % COPIES * global.image), place));
#pragma unroll
                            for (int t = 0; t < Taps; t++, tap = after(tap, tap_pitch))
                                fetched[n][t] = load_input<Width>(tap, weights[t] != 0);
                        }
#pragma unroll
                        for (int n = 0; n < Repeats * COPIES * Taps; n++) {
                            Real terms[Width];
                            widen<T, Width>(fetched[n / Taps][n % Taps], terms);
#pragma unroll
                            for (int i = 0; i < Width; i++) sums[n / Taps / COPIES][i][n / Taps % COPIES] += weights[n % Taps] * terms[i];
                        }
                    } else {
#pragma unroll
                        for (int t = 0; t < Taps; t++) {
                            if (weights[t] == 0) continue;
#pragma unroll
                            for (int r = 0; r < Repeats; r++) {
                                const int tap = span.first - origin + k + t, beside = (Across ? row : column) + (is_inside(r) ? r * gap : 0);
                                const Real* const cells = Across ? in_middle(beside, tap) : in_middle(tap, beside);
                                Real terms[values];
#pragma unroll
                                for (int i = 0; i < values; i += access) widen<Real, access>(load<access>(cells + i), terms + i);
#pragma unroll
                                for (int i = 0; i < values; i++) sums[r][i / kCell][i % kCell] += weights[t] * terms[i];
                            }
                        }
                    }
                } while ((k += Taps) < span.count);
            }

#pragma unroll
            for (int r = 0; r < Repeats; r++) {
                if (!is_inside(r)) break;
                if constexpr (IsFirst) {
                    Real* const cells = Across ? in_middle(row + r * gap, column) : in_middle(row, column + r * gap);
                    const auto made = reinterpret<Values<Bits<Real, access>, values / access>>(sums[r]);
#pragma unroll
                    for (int i = 0; i < values; i += access) store_shared<access>(cells + i, made.at[i / access]);
                } else {
#pragma unroll
                    for (int c = 0; c < COPIES; c++) {
                        Real made[Width];
#pragma unroll
                        for (int i = 0; i < Width; i++) made[i] = sums[r][i][c];
                        T* const copy = after(tile.result, c * global.image);
                        tile.blend.write<Width>(after(copy, in_global + row * global.row + r * place_pitch), made);
                    }
                }
            }
        } while ((row += lanes_down.value * repeats_down) < box.rows);
    }
}
