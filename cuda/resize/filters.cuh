// The two filters of a tile. Neither lets a tap whose weight is 0 into a sum.
#pragma once
#include "tile.cuh"

// Returns its argument, which nvcc then works out once, and not again under the condition of each load.
__device__ __forceinline__ const T* settled(const T* address) {
#ifdef __CUDA_ARCH__
    asm("" : "+l"(address));
#endif
    return address;
}

// Filters the source down its columns, and through a volume's planes, into the middle array.
//
// A thread owns Repeats places along the row, which are as far apart as there are lanes. A place is Width adjacent
// elements of COPIES images. All have the same weights, and the thread loads Taps taps of each before it uses any.
template <int Width, int Repeats, int Taps>
__device__ __forceinline__ void filter_down(const Tile& tile, const T* source) {
    constexpr int values = Width * kCell, access = values < kVector ? values : kVector;
    const Pitches& pitches = tile.arrays.source;
    const Lanes& lanes = tile.tiling.filtering_down;
    const int gap = lanes.across.value, places = PIECE > 1 ? tile.reading.count : tile.reading.count / Width;
    // The elements from one place to the next, in the source and in the middle array.
    const Index in_source = PIECE > 1 ? tile.arrays.channels : Width;
    const int in_middle = PIECE > 1 ? tile.tiling.slice() : Width;
    source += PIECE > 1 ? tile.reading.first * in_source : tile.reading.first;

    tile.for_each_item(lanes, [&](int plane, int row, int lane, int channel) {
        if (lane >= places) return;
        const Span slab = VOLUME ? tile.depth.spans[plane] : Span{0, 1};
        Index starts[Repeats];  // A place outside the tile repeats the work of the first, and is not stored.
#pragma unroll
        for (int r = 0; r < Repeats; r++) {
            const Index element = (lane + r * gap < places ? lane + r * gap : lane) * in_source + channel;
            starts[r] = tile.plane_offset(pitches, plane, slab.first) + element * sizeof(T);
        }
#pragma unroll 1
        do {
            const Span span = tile.down.spans[row];
            Real sums[Repeats][Width][kCell];
#pragma unroll
            for (int n = 0; n < Repeats * values; n++) sums[n / values][n / kCell % Width][n % kCell] = kEmptySum;
#pragma unroll 1
            for (int z = 0; z < slab.count; z++) {
                const Real of_plane = VOLUME ? tile.depth.weight(plane, z) : 1;
                if (of_plane == 0) continue;
                int k = 0;
#pragma unroll 1
                do {
                    Real weights[Taps];
#pragma unroll
                    for (int t = 0; t < Taps; t++)
                        weights[t] = k + t < span.count ? tile.down.weight(row, k + t) * of_plane : 0;
                    const Index top = z * pitches.plane + (span.first + k) * pitches.row;
                    Bits<T, Width> fetched[Repeats * COPIES][Taps];
#pragma unroll
                    for (int n = 0; n < Repeats * COPIES; n++) {
                        const T* const image = after(source, n % COPIES * pitches.image);
                        const T* tap = settled(after(image, starts[n / COPIES] + top));
#pragma unroll
                        for (int t = 0; t < Taps; t++, tap = after(tap, pitches.row))
                            fetched[n][t] = load_input<Width>(tap, weights[t] != 0);
                    }
#pragma unroll
                    for (int n = 0; n < Repeats * COPIES * Taps; n++) {
                        const int r = n / Taps / COPIES, copy = n / Taps % COPIES, t = n % Taps;
                        Real terms[Width];
                        widen<T, Width>(fetched[n / Taps][t], terms);
#pragma unroll
                        for (int i = 0; i < Width; i++) sums[r][i][copy] = fma(weights[t], terms[i], sums[r][i][copy]);
                    }
                } while ((k += Taps) < span.count);
            }
#pragma unroll
            for (int r = 0; r < Repeats; r++) {
                const int place = lane + r * gap;
                Real* const cells = after(tile.middle_row(plane, row), cell_offset(place * in_middle + channel));
                const auto made = reinterpret<Values<Bits<Real, access>, values / access>>(sums[r]);
#pragma unroll
                for (int i = 0; i < values; i += access)
                    if (r == 0 || place < places) store_shared<access>(cells + i, made.at[i / access]);
            }
        } while ((row += int(lanes.down.value)) < tile.down.results.count);
    });
}

// Some adjacent taps of one result, with their offsets in a row of the middle array.
template <int Taps>
struct Gather {
    int offsets[Taps];
    Real weights[Taps];
};

// Filters the middle array across its rows, into the result.
//
// A thread owns Width adjacent pieces of the result's row, which it stores in one access to each of COPIES images. It
// takes Repeats rows at a time. The first Taps taps of each piece stay in registers, and usually there are no others.
template <int Width, int Repeats, int Taps>
__device__ __forceinline__ void filter_across(const Tile& tile, T* result, const Blend<T>& blend) {
    constexpr int values = PIECE * kCell;
    const Pitches& pitches = tile.arrays.result;
    const Lanes& lanes = tile.tiling.filtering_across;
    const Table& table = tile.across;
    const int gap = lanes.down.value, rows = tile.down.results.count;
    const int in_middle = tile.tiling.slice();  // the elements from one column to the next

    tile.for_each_item(lanes, [&](int plane, int row, int lane, int channel) {
        if (lane * Width >= table.results.count * (PIECE > 1 ? 1 : in_middle)) return;
        int columns[Width], firsts[Width], counts[Width], most = 0;
#pragma unroll
        for (int i = 0; i < Width; i++) {
            unsigned column = lane * Width + i;
            const int within = PIECE > 1 || PLANAR ? channel : divmod_in_place(column, tile.tiling.pieces);
            const Span span = table.spans[column];
            columns[i] = column, counts[i] = span.count, most = max(most, span.count);
            firsts[i] = within + (PIECE > 1 ? (span.first - tile.reading.first) * in_middle
                                            : span.first * in_middle - tile.reading.first);
        }
        const auto taps_from = [&](int k) {
            Values<Gather<Taps>, Width> taps;
#pragma unroll
            for (int n = 0; n < Width * Taps; n++) {
                const int i = n / Taps, t = n % Taps;
                const Real weight = taps.at[i].weights[t] = k + t < counts[i] ? table.weight(columns[i], k + t) : 0;
                taps.at[i].offsets[t] = weight != 0 ? cell_offset(firsts[i] + (k + t) * in_middle) : kZeros;
            }
            return taps;
        };
        const auto first_taps = taps_from(0);
        const Index element = PIECE > 1 ? lane * Index(tile.arrays.channels) + channel : lane * Width;
        const Index start = tile.plane_offset(pitches, plane, tile.depth.results.first + plane) + element * sizeof(T);
#pragma unroll 1
        do {
            Real sums[Repeats][Width][values];
            const auto add = [&](const Values<Gather<Taps>, Width>& taps, bool is_first) {
#pragma unroll
                for (int n = 0; n < Repeats * Width * Taps; n++) {
                    const int r = n / Taps / Width, i = n / Taps % Width, t = n % Taps;
                    // A row outside the tile repeats the work of the first, and is not stored.
                    const Real* const line = tile.middle_row(plane, r && row + r * gap < rows ? row + r * gap : row);
                    const Real weight = taps.at[i].weights[t];
                    Real terms[values];
                    widen<Real, values>(load<values>(after(line, taps.at[i].offsets[t])), terms);
#pragma unroll
                    for (int v = 0; v < values; v++)
                        sums[r][i][v] = is_first && t == 0 ? weight * terms[v] : fma(weight, terms[v], sums[r][i][v]);
                }
            };
            add(first_taps, true);
#pragma unroll 1
            for (int k = Taps; k < most; k += Taps) add(taps_from(k), false);
#pragma unroll
            for (int n = 0; n < Repeats * COPIES; n++) {
                const int r = n / COPIES, copy = n % COPIES;
                if (r && row + r * gap >= rows) break;
                Real made[Width * PIECE];
#pragma unroll
                for (int i = 0; i < Width * PIECE; i++) made[i] = PIECE > 1 ? sums[r][0][i] : sums[r][i][copy];
                T* const to = after(after(result, copy * pitches.image), start + (row + r * gap) * pitches.row);
                blend.write<Width * PIECE>(to, made);
            }
        } while ((row += Repeats * gap) < rows);
    });
}
