// Backtrack, for many maps whose rows fit in a block.
//
// A block owns one lower map, and goes down it a band at a time (include/bands.cuh). Windows must see the map as it
// was, so a band is written back only once the next, which searches its last row, has been read.
#include "include/bands.cuh"

using T = ELEMENT;
using Sum = SumOf<T>;

extern "C" __global__ void __launch_bounds__(MAX_THREADS, RESIDENT_BLOCKS)
backtrack_bands(const T* __restrict__ upper, T* lower, int margin, const __grid_constant__ Level level,
                const __grid_constant__ Bands bands) {
    extern __shared__ uint4 shared_memory[];
    const Volume& volume = level.lower;
    const Cell patch{int(blockIdx.x) / volume.patch_columns, int(blockIdx.x) % volume.patch_columns, 0, 0};
    T* const map = lower + volume.map(patch);
    const auto stage = [&](int band) { return reinterpret_cast<char*>(shared_memory) + band % 2 * bands.stage_bytes; };

    bands.searched(stage(0), map, volume, 0).request();
    end_batch();
    for (int band = 0; band < int(bands.count.value); band++) {
        Winners<Nan::loses, T> winners(bands, patch, band);
        Sum gains[CELLS + 1] = {}, parents[CELLS + 1];
#pragma unroll
        for (int c = 0; c < 4; c++) {
            load_parents(upper, level.upper, level.parent(winners.cell, c), parents);
#pragma unroll
            for (int k = 0; k <= CELLS; k++) gains[k] = fmax(gains[k], parents[k]);
        }
        await_batches();
        __syncthreads();
        if (band + 1 < int(bands.count.value)) bands.searched(stage(band + 1), map, volume, band + 1).request();
        end_batch();

        const Staging<T> owned = bands.owned(stage(band), map, volume, band);
        T* const scores = owned.shared + owned.begin - volume.columns;
        winners.search(scores, volume.columns, volume.rows - margin, volume.columns - margin, level.upper.rows);
        __syncthreads();
        winners.scatter([&](int offset, int k) {
            const Sum score = winners.values[k] + gains[k];
            if (score >= Sum(scores[offset])) scores[offset] = T(score);
        });
        await_batches();
        __syncthreads();
        owned.flush();
    }
}
