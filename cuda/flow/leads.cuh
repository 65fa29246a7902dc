// What a seed's search is told besides its prior.
#pragma once
#include "grid.cuh"

// The matcher's hints, for each cell of 2 x 2 of its positions. There may be none.
struct Hints {
    const int2* cells;
    Size size;
    int position;  // in sixteenths of a full-size pixel
    int level;     // of the seeds that ask

    // Returns a motion in whole pixels of that level.
    __device__ __forceinline__ int2 at(Point seed) const {
        if (!cells) return {};
        const auto cell_of = [&](int n) { return int((16u * n << level) / position); };
        const int2 cell = size.own(cells).clamped(cell_of(seed.y), cell_of(seed.x));
        return {((position * cell.x >> level) + 8) >> 4, ((position * cell.y >> level) + 8) >> 4};
    }
};

// A caller's guess is kept for each seed of level 0, and is NaN where there is none.
struct Guess {
    const float2* motions;
    Size size;
    int level;  // of the seeds that ask

    // Returns it in whole pixels of that level, or else `otherwise`.
    __device__ __forceinline__ int2 at(Point seed, int2 otherwise) const {
        if (!motions) return otherwise;
        const float2 motion = size.own(motions).clamped(seed.y << level, seed.x << level);
        if (motion.x != motion.x) return otherwise;
        return {nearest(motion.x / (1 << level)), nearest(motion.y / (1 << level))};
    }
};
