// Rows that are read by many blocks, in a grid that fills the card once. Each warp walks through a stretch of one row.
#pragma once
#include "sorting.cuh"

struct Stretches {
    unsigned width;
    unsigned length;  // of a stretch
    Divisor blocks;   // in a row
};

struct Stretch {
    static constexpr int kBatch = 8;  // loads in flight
    unsigned row, block, start, end;

    __device__ __forceinline__ explicit Stretch(const Stretches& all) : row(blockIdx.x) {
        block = divmod_in_place(row, all.blocks);
        start = min((block * (blockDim.x / 32) + threadIdx.x / 32) * all.length, all.width);
        end = min(start + all.length, all.width);
    }

    // Calls visit(value, position, is_real) in every lane, on 32 adjacent items of the row at a time, in their order.
    template <class Visit>
    __device__ __forceinline__ void walk(const Raw* __restrict__ in, unsigned width, Visit visit) const {
        for (unsigned first = start; first < end; first += 32 * kBatch) {
            const Raw* const own = in + size_t(row) * width + first + lane();
            const int left = end - first - lane();
            Raw values[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; i++) values[i] = 32 * i < left ? own[32 * i] : 0;
#pragma unroll
            for (int i = 0; i < kBatch; i++) visit(values[i], first + lane() + 32 * i, 32 * i < left);
        }
    }
};
