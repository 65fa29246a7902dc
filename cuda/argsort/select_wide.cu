// Picks the first k of rows that many blocks share, for any k, and writes them in their old order.
//
// count_candidates runs once for each byte of the keys. count_chosen then counts what each warp will write, so that
// gather_chosen knows where. Every warp works out the threshold for itself, from the tables that earlier launches left.
// Those tables, which are (rows, bytes, digits), and `in_blocks` hold zeros at first.
#include "stretch.cuh"
#include "threshold.cuh"

// Narrows `t` by the first `bytes` tables of a row, and returns whether it is final.
__device__ __forceinline__ bool narrow_by(Threshold& t, const unsigned* tables, unsigned row, unsigned bytes) {
    for (unsigned byte = 0; byte < bytes; byte++)
        if (t.narrow(tables + (size_t(row) * sizeof(Raw) + byte) * kDigits)) return true;
    return false;
}

extern "C" __global__ void __launch_bounds__(kDigits)
count_candidates(const Raw* __restrict__ in, unsigned* tables, Stretches stretches, unsigned k, unsigned byte) {
    __shared__ unsigned table[kDigits];
    const Stretch stretch(stretches);
    Threshold t{k};
    if (narrow_by(t, tables, stretch.row, byte)) return;
    table[threadIdx.x] = 0;
    __syncthreads();
    stretch.walk(in, stretches.width, [&](Raw value, unsigned, bool is_real) {
        if (is_real) t.count(key_of(value), table);
    });
    __syncthreads();
    if (const unsigned count = table[threadIdx.x])
        atomicAdd(tables + (size_t(stretch.row) * sizeof(Raw) + byte) * kDigits + threadIdx.x, count);
}

struct __align__(8) Chosen {
    unsigned below, tied;
};

extern "C" __global__ void __launch_bounds__(kDigits)
count_chosen(const Raw* __restrict__ in, const unsigned* __restrict__ tables, Chosen* in_blocks, Chosen* in_warps,
             Stretches stretches, unsigned k) {
    const Stretch stretch(stretches);
    Threshold t{k};
    narrow_by(t, tables, stretch.row, sizeof(Raw));
    unsigned below = 0, within = 0;
    stretch.walk(in, stretches.width, [&](Raw value, unsigned, bool is_real) {
        below += is_real && key_of(value) < t.prefix, within += is_real && key_of(value) <= t.last_tie();
    });
    const Chosen chosen{sum_of_all_lanes(below), sum_of_all_lanes(within - below)};
    if (lane() == 0) {
        in_warps[(size_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32] = chosen;
        atomicAdd(&in_blocks[blockIdx.x].below, chosen.below), atomicAdd(&in_blocks[blockIdx.x].tied, chosen.tied);
    }
}

// A null `in_indices` stands for 0, 1, 2, ...
extern "C" __global__ void __launch_bounds__(kDigits)
gather_chosen(const Raw* __restrict__ in, const int* __restrict__ in_indices, Raw* __restrict__ values,
              int* __restrict__ indices, const unsigned* __restrict__ tables, const Chosen* __restrict__ in_blocks,
              const Chosen* __restrict__ in_warps, Stretches stretches, unsigned k) {
    const Stretch stretch(stretches);
    Chosen before = lane() < threadIdx.x / 32 ? in_warps[size_t(blockIdx.x) * blockDim.x / 32 + lane()] : Chosen{};
#pragma unroll 4
    for (unsigned back = 1 + lane(); back <= stretch.block; back += 32)
        before.below += in_blocks[blockIdx.x - back].below, before.tied += in_blocks[blockIdx.x - back].tied;
    before = {sum_of_all_lanes(before.below), sum_of_all_lanes(before.tied)};
    Threshold t{k};
    narrow_by(t, tables, stretch.row, sizeof(Raw));

    const unsigned lower_lanes = (1u << lane()) - 1;
    stretch.walk(in, stretches.width, [&](Raw value, unsigned position, bool is_real) {
        const bool is_within = is_real && key_of(value) <= t.last_tie();
        const unsigned within = __ballot_sync(kWholeWarp, is_within);
        if (!within) return;
        const bool is_below = is_real && key_of(value) < t.prefix;
        const unsigned below = __ballot_sync(kWholeWarp, is_below), tied = within & ~below;
        const unsigned earlier_ties = before.tied + __popc(tied & lower_lanes);
        if (is_below || (is_within && earlier_ties < t.ties)) {
            const unsigned place = before.below + __popc(below & lower_lanes) + min(earlier_ties, t.ties);
            const size_t to = size_t(stretch.row) * k + place;
            values[to] = value;
            indices[to] = in_indices ? in_indices[size_t(stretch.row) * stretches.width + position] : position;
        }
        before.below += __popc(below), before.tied += __popc(tied);
    });
}
