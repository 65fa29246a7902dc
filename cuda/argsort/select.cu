// Picks the first k of each tile of each row, without sorting, and writes them in their old order.
//
// A block holds a tile's keys in registers, and finds the k-th. What it writes is a shorter row of candidates with the
// same first k, so the plan repeats this until the row is short enough to sort.
#include "shared.cuh"
#include "threshold.cuh"

// `tables` holds zeros, kDigits of them for each byte of a key.
__device__ __forceinline__ Threshold find_threshold(const Key (&keys)[ITEMS], unsigned k, unsigned* tables) {
#pragma unroll 1
    for (Threshold t{k};; tables += kDigits) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) t.count(keys[i], tables);
        __syncthreads();
        if (t.narrow(tables)) return t;  // Every warp finds the digit for itself, which saves a barrier.
    }
}

struct Shared {
    unsigned tables, warp_totals, votes, chosen;
};

// A row's tiles differ in length by at most 1, and each has at least k items.
// A null `in_indices` stands for 0, 1, 2, ...
extern "C" __global__ void __launch_bounds__(256, 4)
select_first(const Raw* __restrict__ in, const int* __restrict__ in_indices, Raw* __restrict__ values,
             int* __restrict__ indices, unsigned width, unsigned k, Divisor tiles, const Shared shared) {
    unsigned* const tables = shared_array<unsigned>(shared.tables);
    unsigned* const warp_totals = shared_array<unsigned>(shared.warp_totals);
    uint2* const votes = shared_array<uint2>(shared.votes);  // on 32 items: which are below, and which tie
    unsigned short* const chosen = shared_array<unsigned short>(shared.chosen);

    unsigned row = blockIdx.x;
    const unsigned tile = divmod_in_place(row, tiles), shorter = divide(width, tiles);
    const unsigned longer_tiles = width - shorter * tiles.value;
    const unsigned first = tile * shorter + min(tile, longer_tiles), count = shorter + (tile < longer_tiles);
    const size_t start = size_t(row) * width + first;
    in += start;

    const int left = count - first_position(ITEMS);
    Key keys[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) keys[i] = 32 * i < left ? (in + first_position(ITEMS))[32 * i] : 0;
    for (unsigned i = threadIdx.x; i < sizeof(Raw) * kDigits; i += blockDim.x) tables[i] = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) keys[i] = 32 * i < left ? key_of(keys[i]) : kLastKey;
    __syncthreads();
    const Threshold t = find_threshold(keys, k, tables);

    // Lane i takes over the 32 adjacent items that were item i of its warp, and lists the chosen ones.
    const Key last_tie = t.last_tie();
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const uint2 vote{__ballot_sync(kWholeWarp, keys[i] < t.prefix), __ballot_sync(kWholeWarp, keys[i] <= last_tie)};
        if (lane() == 0) votes[threadIdx.x + i] = vote;
    }
    __syncwarp();
    const uint2 own = lane() < ITEMS ? votes[threadIdx.x] : uint2{};
    const unsigned below = own.x, tied = own.y & ~own.x;
    const unsigned counts = __popc(below) | __popc(tied) << 16;
    unsigned before = sum_of_lower_lanes(counts);
    if (lane() == 31) warp_totals[threadIdx.x / 32] = before + counts;
    __syncthreads();
    for (unsigned warp = 0; warp < threadIdx.x / 32; warp++) before += warp_totals[warp];

    unsigned ties = before >> 16, place = (before & 0xffff) + min(ties, t.ties);
    for (unsigned bits = ties < t.ties ? below | tied : below; bits; bits &= bits - 1) {
        const unsigned bit = __ffs(bits) - 1;
        if (below >> bit & 1 || ties++ < t.ties) chosen[place++] = (threadIdx.x / 32 * ITEMS + lane()) * 32 + bit;
    }
    __syncthreads();

    for (unsigned i = threadIdx.x; i < k; i += blockDim.x) {
        values[size_t(blockIdx.x) * k + i] = in[chosen[i]];
        indices[size_t(blockIdx.x) * k + i] = in_indices ? in_indices[start + chosen[i]] : first + chosen[i];
    }
}
