// One pass of a radix sort of rows that are too wide for a block: a stable sort by the byte at `shift`.
//
// A block owns a tile of a row. count_digits counts each tile's digits, sum_counts turns those into the counts of all
// earlier tiles, and move_by_digit then knows where each item goes. Counts are (rows, digits, tiles).
//
// A null `in_indices` stands for 0, 1, 2, ... With GATHER only indices move between passes, and `in` is always the
// layer's input: that is slower, but needs no room for values when the results are too short to lend any.
#include "sorting.cuh"

struct Pass {
    unsigned width, shift;
    Divisor tiles;
};

__device__ __forceinline__ unsigned digit_of(Raw value, unsigned shift) { return key_of(value) >> shift & 255; }

// The items of this block's tile. Past the row's end they have the last digit, and so stay at the end.
struct RowTile {
    unsigned row, number, count;
    Raw values[ITEMS];
    int indices[ITEMS];

    __device__ __forceinline__ RowTile(const Raw* in, const int* in_indices, const Pass& pass) : row(blockIdx.x) {
        number = divmod_in_place(row, pass.tiles);
        const unsigned start = number * ITEMS * THREADS, first = start + first_position(ITEMS);
        count = min(pass.width - start, unsigned(ITEMS * THREADS));
        const size_t row_start = size_t(row) * pass.width;
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            indices[i] = in_indices && real(i) ? (in_indices + row_start + first)[32 * i] : first + 32 * i;
            values[i] = !real(i) ? 0 : GATHER ? in[row_start + indices[i]] : (in + row_start + first)[32 * i];
        }
    }
    __device__ __forceinline__ bool real(int i) const { return 32 * i < int(count) - first_position(ITEMS); }
    __device__ __forceinline__ size_t counter(unsigned digit, const Pass& pass) const {
        return (size_t(row) * kDigits + digit) * pass.tiles.value + number;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
count_digits(const Raw* __restrict__ in, const int* __restrict__ in_indices, unsigned* __restrict__ counts, Pass pass) {
    extern __shared__ uint4 shared_memory[];
    unsigned* const table = reinterpret_cast<unsigned*>(shared_memory);
    const RowTile tile(in, in_indices, pass);
    if (threadIdx.x < kDigits) table[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
        if (tile.real(i)) atomicAdd(table + digit_of(tile.values[i], pass.shift), 1u);
    __syncthreads();
    if (threadIdx.x < kDigits) counts[tile.counter(threadIdx.x, pass)] = table[threadIdx.x];
}

// A warp owns one digit of one row.
extern "C" __global__ void sum_counts(unsigned* __restrict__ counts, unsigned* __restrict__ totals, unsigned tiles) {
    constexpr int kBatch = 8;
    const size_t line = (size_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
    counts += line * tiles;
    unsigned total = 0;
    for (unsigned first = 0; first < tiles; first += 32 * kBatch) {
        unsigned batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; i++)
            batch[i] = first + 32 * i + lane() < tiles ? counts[first + 32 * i + lane()] : 0;
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
            if (first + 32 * i >= tiles) break;
            const unsigned before = total + sum_of_lower_lanes(batch[i]);
            if (first + 32 * i + lane() < tiles) counts[first + 32 * i + lane()] = before;
            total = __shfl_sync(kWholeWarp, before + batch[i], 31);
        }
    }
    if (lane() == 0) totals[line] = total;
}

// The tile is sorted in shared memory first, so that the items of each digit leave together. Only the first `kept` of
// each row are written, and no values if `out` is null.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
move_by_digit(const Raw* __restrict__ in, const int* __restrict__ in_indices, Raw* __restrict__ out,
              int* __restrict__ out_indices, const unsigned* __restrict__ counts, const unsigned* __restrict__ totals,
              Pass pass, unsigned kept) {
    extern __shared__ uint4 shared_memory[];
    unsigned* const shifts = reinterpret_cast<unsigned*>(shared_memory);  // from a place in the tile to one in the row
    unsigned* const tables = shifts + kDigits;
    int* const indices = reinterpret_cast<int*>(tables + (1 + THREADS / 32) * kDigits);
    Raw* const values = reinterpret_cast<Raw*>(indices + ITEMS * THREADS);

    const RowTile tile(in, in_indices, pass);
    if (threadIdx.x < kDigits) shifts[threadIdx.x] = counts[tile.counter(threadIdx.x, pass)];
    rank_by_digit<ITEMS>(
        tables, pass.shift,
        [&](int i, unsigned shift) { return tile.real(i) ? digit_of(tile.values[i], shift) : kDigits - 1; },
        [&](int i, unsigned place) { values[place] = tile.values[i], indices[place] = tile.indices[i]; });
    if (threadIdx.x < 32) {
        const PerDigit in_row = PerDigit::read(totals + size_t(tile.row) * kDigits).starts();
        const PerDigit in_tile = PerDigit::read(tables).starts();
        PerDigit shift = PerDigit::read(shifts);
#pragma unroll
        for (int i = 0; i < 8; i++) shift.at[i] += in_row.at[i] - in_tile.at[i];
        shift.write_shared(shifts);
    }
    __syncthreads();

    const size_t row_start = size_t(tile.row) * kept;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const unsigned from = i * THREADS + threadIdx.x;
        const Raw value = values[from];
        const unsigned to = from + shifts[digit_of(value, pass.shift)];
        if (from < tile.count && to < kept) {
            if (out) out[row_start + to] = value;
            out_indices[row_start + to] = indices[from];
        }
    }
}
