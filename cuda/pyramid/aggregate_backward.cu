// The gradient of Aggregate with pooling, for maps whose rows fit in a block.
//
// A block owns one band of one lower map (bands.cuh), and builds its gradient in shared memory. A parent's
// divisor depends on which of its children have values, and reading the other three to find out would cost most of the
// time. So this takes it that only windows outside the map lack one. If it meets a window of -inf it sets `masked`,
// and aggregate_general.cu does the work again. Blending cannot be done twice, so it has a launch that only looks.
#define WIDE_INDEX 0  // The plan takes the general kernels for counts that 32 bits cannot hold.
#include "averaging.cuh"
#include "bands.cuh"
#include "shared.cuh"

struct Shared {
    unsigned factors, sums;
};

extern "C" __global__ void MAX_REGISTERS(REGISTERS)
aggregate_backward_bands(const T* __restrict__ dupper, const T* __restrict__ lower, const float* __restrict__ weights,
                         T* __restrict__ out, Blend<T> blend, Accumulator norm, int* masked, int looking,
                         const __grid_constant__ Level level, const __grid_constant__ Bands bands, const Shared shared) {
    if (BLEND && !looking && *masked) return;
    const Volume& volume = level.lower;
    unsigned block = blockIdx.x;
    const int band = divmod_in_place(block, bands.count);
    const Cell patch{int(block) / volume.patch_columns, int(block) % volume.patch_columns, 0, 0};

    // The sums take the place of the scores, once those are searched.
    Accumulator* const factors = shared_array<Accumulator>(shared.factors);  // by parent and mask
    Accumulator* const sums = shared_array<Accumulator>(shared.sums);
    const Staging<T> searched = bands.searched(sums, lower + volume.map(patch), volume, band);
    const Staging<T> owned = bands.owned(sums, out + volume.map(patch), volume, band);
    searched.request(lower + volume.size()).send(sums);
    commit_copies();

    Winners<Nan::wins, T> winners(bands, patch, band);
    Parents<T> parents[4];
#pragma unroll
    for (int c = 0; c < 4; c++) parents[c].load(dupper, level.upper, level.parent(winners.cell, c));
    const Averaging averaging{level, weights, norm};
    const Accumulator weight = averaging.weight(patch);
    for (int n = threadIdx.x; n < 64; n += blockDim.x)
        factors[n] = averaging.factor(level.parent(patch, n / 16), n % 16);
    wait_for_copies();
    __syncthreads();

    Accumulator gradients[CELLS + 1] = {};
#pragma unroll
    for (int c = 0; c < 4; c++) {
        const Cell parent = level.parent(winners.cell, c);
        const unsigned across = column_mask(level, parent.x);
        const Accumulator factor = factors[16 * c + across];
        if (all_within(parent.y - 1, CELLS + 3, valued(volume.rows))) {  // Each has children in both rows.
#pragma unroll
            for (int k = 0; k <= CELLS; k++)
                if (factor != 0) gradients[k] += factor * Accumulator(parents[c][k]);
        } else {
#pragma unroll
            for (int k = 0; k <= CELLS; k++)
                gradients[k] += scaled(parents[c][k], factors[16 * c + (row_mask(level, parent.y + k) & across)]);
        }
    }
    const T* const scores = searched.shared + searched.begin - (band ? 0 : volume.columns);
    winners.search(scores, volume.columns, volume.rows, volume.columns, valued(volume.rows));
    if (winners.empty) *masked = 1;
    if (BLEND && looking) return;
    __syncthreads();

    constexpr int kPiece = 16 / sizeof(Accumulator);
    for (int i = (owned.begin & -kPiece) + threadIdx.x * kPiece; i < owned.end; i += blockDim.x * kPiece)
        store_shared<kPiece>(sums + i, {});
    __syncthreads();
    Accumulator* const top = sums + owned.begin - volume.columns;
    winners.scatter([&](unsigned i, int k) { top[i] += weight * gradients[k]; });
    owned.cover([&](int i, auto width) {
        constexpr int n = decltype(width)::value, piece = n < kPiece ? n : kPiece;
        Accumulator values[n];
#pragma unroll
        for (int done = 0; done < n; done += piece)
            widen<Accumulator, piece>(load<piece>(sums + i + done), values + done);
        store_global<n>(owned.global + i, blend.mix<n>(owned.global + i, values));
    });
}

extern "C" __global__ void set_flag(int* flag, int value) { *flag = value; }
