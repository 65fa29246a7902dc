// The maximum over all channels and a square window, and its index.
//
// The channels are dealt into chunks, like cards, so that a small batch still fills the device. With more than one,
// each chunk leaves a candidate for every cell, and `pick_candidates` chooses among them.
#include "maxima.cuh"
#include "shared.cuh"
#include "windows.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;

struct alignas(16) Candidate {
    Accumulator value = kLowest;
    Index index = ~0ull;

    __device__ __forceinline__ void challenge(const Candidate& other) {
        if (beats<Nan::wins>(other.value, value) || (!beats<Nan::wins>(value, other.value) && other.index < index))
            *this = other;
    }
    // Leaves every lane with the best of the warp.
    __device__ __forceinline__ void challenge_warp() {
        for (int flip = 16; flip; flip /= 2) challenge(from_lane(*this, flip));
    }
};
static_assert(sizeof(Candidate) <= CANDIDATE_BYTES, "the plan must allot enough scratch for each candidate");

struct Pooling {
    Windows windows;
    Index batch, cells;  // `cells` counts through the batch
    Divisor chunks, cells_each;

    __device__ __forceinline__ Index image_size() const { return windows.channels.value * windows.plane(); }
    __device__ __forceinline__ Index channels_in(Index chunk) const {
        return divide(windows.channels.value - chunk - 1, chunks) + 1;
    }
};

struct Results {
    const T* x;
    T* maxima;
    long long* indices;
    Candidate* candidates;

    // The maximum is read again, which keeps its bits.
    __device__ __forceinline__ void finish(const Pooling& p, Index cell, Index index) const {
        maxima[cell] = x[divide(cell, p.cells_each) * p.image_size() + index], indices[cell] = index;
    }
    __device__ __forceinline__ void offer(const Pooling& p, Index chunk, Index cell, const Candidate& best) const {
        if (p.chunks.value > 1) candidates[chunk * p.cells + cell] = best;
        else finish(p, cell, best.index);
    }
};

struct Shared {
    unsigned values, turns;
};

// A block owns one chunk of the windows in `cell_rows` rows of cells. A thread takes the maximum of one vector through
// the chunk's channels, and then that of one window in shared memory. The plan gives a chunk only channels that start at
// the same offset within a vector.
extern "C" __global__ void __launch_bounds__(512, 2)
pool_channel_bands(const T* __restrict__ x, T* maxima, long long* indices, Candidate* candidates,
                   const __grid_constant__ Pooling p, int cell_rows, const Divisor bands, const Shared shared) {
    Accumulator* const values = shared_array<Accumulator>(shared.values);
    unsigned* const turns = shared_array<unsigned>(shared.turns);  // of each maximum in the chunk
    const Windows& w = p.windows;
    const int columns = w.columns.value, size = w.size.value, stride = w.stride.value;

    unsigned image = blockIdx.x;
    const Index top = Index(divmod_in_place(image, bands)) * cell_rows, chunk = divmod_in_place(image, p.chunks);
    const int rows = min(Index(cell_rows), w.cell_rows.value - top), length = ((rows - 1) * stride + size) * columns;
    const Index first = chunk * w.plane() + top * stride * columns, step = p.chunks.value * w.plane();
    const T* const band = x + image * p.image_size() + first;
    const T* const end = x + p.batch * p.image_size();
    const int shift = reinterpret_cast<size_t>(band) / sizeof(T) % WIDTH;
    const unsigned channels = p.channels_in(chunk);

    for (int i = threadIdx.x * WIDTH; i < shift + length; i += blockDim.x * WIDTH) {
        Accumulator best[WIDTH];
        unsigned best_turns[WIDTH] = {}, turn = 0;
#pragma unroll
        for (int e = 0; e < WIDTH; e++) best[e] = kLowest;
        const auto take = [&](Bits<T, WIDTH> bits) {
            Accumulator next[WIDTH];
            widen<T, WIDTH>(bits, next);
#pragma unroll
            for (int e = 0; e < WIDTH; e++)
                if (beats<Nan::wins>(next[e], best[e])) best[e] = next[e], best_turns[e] = turn;
            turn++;
        };
        const T* from = band - shift + i;
        const unsigned whole = channels - (from + (channels - 1) * step + WIDTH > end);
        while (turn + AHEAD <= whole) {
            Bits<T, WIDTH> fetched[AHEAD];
#pragma unroll
            for (int n = 0; n < AHEAD; n++, from += step) fetched[n] = load_input<WIDTH>(from);
#pragma unroll
            for (int n = 0; n < AHEAD; n++) take(fetched[n]);
        }
        for (; turn < whole; from += step) take(load_input<WIDTH>(from));
        if (turn < channels) {  // The array ends inside this vector.
            Values<T, WIDTH> last;
#pragma unroll
            for (int e = 0; e < WIDTH; e++) last.at[e] = from + e < end ? from[e] : T(kLowest);
            take(reinterpret<Bits<T, WIDTH>>(last));
        }
#pragma unroll
        for (int e = 0; e < WIDTH; e++) values[i + e] = best[e], turns[i + e] = best_turns[e];
    }
    __syncthreads();

    const unsigned across = w.cell_columns.value;
    for (unsigned cell = threadIdx.x; cell < rows * across; cell += blockDim.x) {
        unsigned row = cell;
        int corner = divmod_in_place(row, w.cell_columns) * stride;
        corner += row * stride * columns;
        Candidate best;
        for (int r = 0; r < size; r++)
            for (int i = corner + r * columns; i < corner + r * columns + size; i++)
                best.challenge({values[shift + i], first + turns[shift + i] * step + i});
        Results{x, maxima, indices, candidates}.offer(p, chunk, image * p.cells_each.value + top * across + cell, best);
    }
}

// For windows whose rows do not fit in shared memory. A warp owns one chunk of one window.
extern "C" __global__ void pool_channel_windows(const T* __restrict__ x, T* maxima, long long* indices,
                                                Candidate* candidates, const __grid_constant__ Pooling p) {
    const Windows& w = p.windows;
    for (Index job = thread_index() / 32; job < p.cells * p.chunks.value; job += Index(gridDim.x) * blockDim.x / 32) {
        Index image = job;
        const Index chunk = divmod_in_place(image, p.chunks), cell = image;
        const Index left = divmod_in_place(image, w.cell_columns) * w.stride.value;
        const Index top = divmod_in_place(image, w.cell_rows) * w.stride.value;
        Candidate best;
        for (Index n = threadIdx.x % 32; n < p.channels_in(chunk) * w.size.value * w.size.value; n += 32) {
            Index turn = n;
            const Index column = left + divmod_in_place(turn, w.size), row = top + divmod_in_place(turn, w.size);
            const Index index = (chunk + turn * p.chunks.value) * w.plane() + row * w.columns.value + column;
            best.challenge({Accumulator(x[image * p.image_size() + index]), index});
        }
        best.challenge_warp();
        if (threadIdx.x % 32 == 0) Results{x, maxima, indices, candidates}.offer(p, chunk, cell, best);
    }
}

// A warp owns one cell.
extern "C" __global__ void pick_candidates(const T* __restrict__ x, T* maxima, long long* indices,
                                           const Candidate* __restrict__ candidates,
                                           const __grid_constant__ Pooling p) {
    const Index cell = thread_index() / 32;
    if (cell >= p.cells) return;
    Candidate best;
    for (Index chunk = threadIdx.x % 32; chunk < p.chunks.value; chunk += 32)
        best.challenge(candidates[chunk * p.cells + cell]);
    best.challenge_warp();
    if (threadIdx.x % 32 == 0) Results{x, maxima, indices}.finish(p, cell, best.index);
}
