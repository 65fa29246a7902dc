// Backtrack, for many maps whose rows fit in a block.
//
// A block owns one lower map, and goes down it a band at a time (bands.cuh). Windows must see the map as it
// was, so a band is written back only once the next, which searches its last row, has been read.
#define WIDE_INDEX 0  // The plan takes the general kernels for counts that 32 bits cannot hold.
#include "bands.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;

extern "C" __global__ void MAX_REGISTERS(REGISTERS)
backtrack_bands(const T* __restrict__ upper, T* lower, int margin, const __grid_constant__ Level level,
                const __grid_constant__ Bands bands) {
    extern __shared__ uint4 shared_memory[];
    const Volume& volume = level.lower;
    const Cell patch{int(blockIdx.x) / volume.patch_columns, int(blockIdx.x) % volume.patch_columns, 0, 0};
    T* const map = lower + volume.map(patch);
    const auto stage = [&](int band) { return reinterpret_cast<char*>(shared_memory) + band % 2 * bands.stage_bytes; };

    const auto request = [&](int band) {
        bands.searched(stage(band), map, volume, band).request(lower + volume.size()).send(stage(band));
        commit_copies();
    };

    request(0);
    for (int band = 0; band < int(bands.count.value); band++) {
        Winners<Nan::loses, T> winners(bands, patch, band);
        Parents<T> parents[4];
#pragma unroll
        for (int c = 0; c < 4; c++) parents[c].load(upper, level.upper, level.parent(winners.cell, c));
        T offers[CELLS + 1];  // each window's gain, and then its winner's new score
#pragma unroll
        for (int k = 0; k <= CELLS; k++) {
            const T some = greatest<Nan::loses>(T(0.0f), parents[0][k], parents[1][k]);
            offers[k] = greatest<Nan::loses>(some, parents[2][k], parents[3][k]);
        }
        wait_for_copies();
        __syncthreads();
        if (band + 1 < int(bands.count.value)) request(band + 1);

        const Staging<T> owned = bands.owned(stage(band), map, volume, band);
        T* const scores = owned.shared + owned.begin - volume.columns;
        winners.search(scores, volume.columns, volume.rows - margin, volume.columns - margin, level.upper.rows);
#pragma unroll
        for (int k = 0; k <= CELLS; k++) offers[k] = T(Accumulator(winners.values[k]) + Accumulator(offers[k]));
        __syncthreads();
        winners.scatter([&](unsigned i, int k) { scores[i] = greater<Nan::loses>(scores[i], offers[k]); });
        wait_for_copies();
        __syncthreads();
        owned.flush();
    }
}
