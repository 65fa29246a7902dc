// Separable pooling of (outer, rows, columns, inner) images, and its gradient, for windows that fit in registers.
//
// Both passes are a filter across each row and a filter down each column (filter.cuh), and BACKWARD picks the
// adjoint. Pooling makes a small image from a big one. A row is `columns * inner` elements long, and a band is one run
// of rows in one image. There are two kernels, and pycudaops/layers/pooling/tiling.py chooses between them:
//
//   pool_direct  keeps everything in registers. It needs many aligned channels to be fast.
//   pool_tiled   passes one filter's result to the other through shared memory. The big side is then read or written
//                as flat rows, whatever the channel count and alignment.
#include "rows.cuh"
#include "shared.cuh"
#include "staging.cuh"

#if !TILED

// A thread owns one run of columns in one band. It filters each row across, and feeds that to the filter down.
// Neighbours share the overlap of their windows through the caches.
extern "C" __global__ void __launch_bounds__(256, RESIDENT_BLOCKS)
pool_direct(const T* __restrict__ in, T* __restrict__ out, Blend<T> blend,
            const __grid_constant__ Weights<Y, Accumulator> down,
            const __grid_constant__ Weights<X, Accumulator> across, const Geometry g, Index items) {
    Index item = thread_index();
    if (item >= items) return;
    const int inner = INNER ? INNER : g.inner;
    const int channel = kDense ? 0 : divmod_in_place(item, g.groups) * CHANNELS;
    const int run = divmod_in_place(item, g.runs);
    const BandPair b =
        locate(in, out, g, item, run * X::input_step * inner + channel, run * X::outputs * inner + channel);

    Filter<Y, Accumulator, kRunLength> filter{down, b.run};
    pipeline<Y::inputs, AHEAD>(
        [&](int m) { return fetch_run<T, IN_WIDTH>(inner, [&](int offset) { return b.in.read(m, offset); }); },
        [&](int m, const auto& fetched) {
            filter.feed(m, filter_across<T, IN_WIDTH>(fetched, across, run).at, [&](int n, const Accumulator* sums) {
                scatter_run<OUT_WIDTH>(sums, inner, [&](int offset, const Accumulator* values) {
                    b.out.write(n, offset, values, blend);
                });
            });
        });
}

#else

// A block owns `bands` bands of one strip of columns, and shared memory holds the image between the two filters. The
// filter down works on flat rows. It touches the bigger array: the input or, with ACROSS_FIRST, the output. With SLICE,
// a tile holds only that many of the channels, which leaves room for more pixels. STAGED_IN and STAGED_OUT pass a tile
// of whole rows through shared memory on its way in or out (staging.cuh).
struct Tile {
    int bands;
    int pitch;        // of a row in shared memory
    int margin;       // elements of that row before the strip, for the padding
    unsigned spare;   // the byte at which staged rows start in shared memory, after the rows of all bands
    Divisor slices;   // of the channels
    Divisor strips;   // across the image
    Divisor vectors;  // of FLAT_WIDTH elements, that cover a row in shared memory
};

// The rows in shared memory for each band, and the elements in one access to them.
constexpr int kTileRows = ACROSS_FIRST ? Y::inputs : Y::outputs;
constexpr int kPiece = FLAT_WIDTH * sizeof(Accumulator) > 16 ? 16 / sizeof(Accumulator) : FLAT_WIDTH;

extern "C" __global__ void __launch_bounds__(256, RESIDENT_BLOCKS)
pool_tiled(const T* __restrict__ in, T* __restrict__ out, Blend<T> blend,
           const __grid_constant__ Weights<Y, Accumulator> down, const __grid_constant__ Weights<X, Accumulator> across,
           const Geometry g, Index all_bands, const Tile tile) {
    Accumulator* const middle = reinterpret_cast<Accumulator*>(shared_memory);

    unsigned block = blockIdx.x;
    const int slice = SLICE ? divmod_in_place(block, tile.slices) * SLICE : 0;
    const int first_run = divmod_in_place(block, tile.strips) * int(g.runs.value);
    const Index first_band = Index(block) * tile.bands;
    const unsigned bands = min(Index(tile.bands), all_bands - first_band);
    const int inner = INNER ? INNER : g.inner, in_step = X::input_step * inner, out_step = X::outputs * inner;
    const int depth = SLICE ? SLICE : inner, tile_step = (ACROSS_FIRST ? X::outputs : X::input_step) * depth;

#if STAGED_IN || STAGED_OUT
    // The input has been used by the time that there is any output, so they share their space.
    void* const spare = shared_array<char>(tile.spare);
    const BandPair top = locate(in, out, g, first_band, 0, 0);
    const BandPair bottom = locate(in, out, g, first_band + bands - 1, 0, 0);
    const Staging<T> staged_in(spare, top.in.nearest_row(0), bottom.in.nearest_row(Y::inputs));
    const Staging<T> staged_out(spare, top.out.first, bottom.out.nearest_row(Y::outputs));
#endif
    const auto read = [&](const BandPair& b, int row, int offset) {
#if STAGED_IN
        const T* const from = staged_in.mirror(b.in.first) + row * b.in.length + offset;
        return b.in.holds(row, offset) ? load<IN_WIDTH>(from) : Bits<T, IN_WIDTH>{};
#else
        return b.in.read(row, offset);
#endif
    };
    const auto write = [&](const BandPair& b, int row, int offset, const Accumulator* values) {
#if STAGED_OUT
        T* const to = staged_out.mirror(b.out.first) + row * b.out.length + offset;
        if (b.out.holds(row, offset)) store_shared<OUT_WIDTH>(to, round_to<T, OUT_WIDTH>(values));
#else
        b.out.write(row, offset, values, blend);
#endif
    };

    // A thread owns one vector of the flat rows, down one band.
    const auto filter_columns = [&] {
        for (unsigned item = threadIdx.x; item < bands * unsigned(tile.vectors.value); item += blockDim.x) {
            unsigned band = item;
            const int column = divmod_in_place(band, tile.vectors) * FLAT_WIDTH;
            int origin = first_run * tile_step - tile.margin + column;
#if SLICE
            const int channel = column % SLICE;
            if (slice + channel >= inner) continue;
            origin = (origin - channel) / SLICE * inner + slice + channel;
#endif
            const BandPair b = locate(in, out, g, first_band + band, origin, origin);
            Accumulator* const rows = middle + band * kTileRows * tile.pitch + column;

            Filter<Y, Accumulator, FLAT_WIDTH> filter{down, b.run};
            Accumulator input[FLAT_WIDTH];
#if ACROSS_FIRST
#pragma unroll
            for (int m = 0; m < Y::inputs; m++) {
#pragma unroll
                for (int i = 0; i < FLAT_WIDTH; i += kPiece)
                    widen<Accumulator, kPiece>(load<kPiece>(rows + m * tile.pitch + i), input + i);
                filter.feed(m, input, [&](int n, const Accumulator* sums) {
#pragma unroll
                    for (int i = 0; i < FLAT_WIDTH; i += OUT_WIDTH) write(b, n, i, sums + i);
                });
            }
#else
            const auto fetch = [&](int m) {
                Values<Bits<T, IN_WIDTH>, FLAT_WIDTH / IN_WIDTH> fetched;
#pragma unroll
                for (int i = 0; i < FLAT_WIDTH; i += IN_WIDTH) fetched.at[i / IN_WIDTH] = read(b, m, i);
                return fetched;
            };
            pipeline<Y::inputs, AHEAD>(fetch, [&](int m, const auto& fetched) {
#pragma unroll
                for (int i = 0; i < FLAT_WIDTH; i += IN_WIDTH) widen<T, IN_WIDTH>(fetched.at[i / IN_WIDTH], input + i);
                filter.feed(m, input, [&](int n, const Accumulator* sums) {
#pragma unroll
                    for (int i = 0; i < FLAT_WIDTH; i += kPiece)
                        store_shared<kPiece>(rows + n * tile.pitch + i, round_to<Accumulator, kPiece>(sums + i));
                });
            });
#endif
        }
    };

    // A thread owns one run of columns, in every row of one band.
    const auto filter_rows = [&] {
        for (unsigned item = threadIdx.x; item < bands * unsigned(g.runs.value * g.groups.value); item += blockDim.x) {
            unsigned band = item;
            const int channel = kDense ? 0 : divmod_in_place(band, g.groups) * CHANNELS;
            const int local_run = divmod_in_place(band, g.runs), run = first_run + local_run;
            const int first = slice + channel;
            if (SLICE && first >= inner) continue;
            const BandPair b = locate(in, out, g, first_band + band, run * in_step + first, run * out_step + first);
            Accumulator* const rows =
                middle + band * kTileRows * tile.pitch + tile.margin + local_run * tile_step + channel;
#if ACROSS_FIRST
            pipeline<kTileRows, AHEAD>(
                [&](int m) { return fetch_run<T, IN_WIDTH>(inner, [&](int offset) { return read(b, m, offset); }); },
                [&](int m, const auto& fetched) {
                    const auto result = filter_across<T, IN_WIDTH>(fetched, across, run);
                    scatter_run<SHARED_WIDTH>(result.at, depth, [&](int offset, const Accumulator* values) {
                        store_shared<SHARED_WIDTH>(rows + m * tile.pitch + offset,
                                                   round_to<Accumulator, SHARED_WIDTH>(values));
                    });
                });
#else
#pragma unroll
            for (int n = 0; n < kTileRows; n++) {
                const auto fetched = fetch_run<Accumulator, SHARED_WIDTH>(
                    depth, [&](int offset) { return load<SHARED_WIDTH>(rows + n * tile.pitch + offset); });
                const auto result = filter_across<Accumulator, SHARED_WIDTH>(fetched, across, run);
                scatter_run<OUT_WIDTH>(result.at, inner,
                                       [&](int offset, const Accumulator* values) { write(b, n, offset, values); });
            }
#endif
        }
    };

#if STAGED_IN
    staged_in.fill();
    __syncthreads();
#endif
    ACROSS_FIRST ? filter_rows() : filter_columns();
    __syncthreads();
    ACROSS_FIRST ? filter_columns() : filter_rows();
#if STAGED_OUT
    __syncthreads();
    staged_out.flush();
#endif
}

#endif
