// The levels of b that a lookup samples, and the window that a position has in each.
//
// Sampling is linear, so a pixel's results are blends of its products with a window of whole pixels that is one wider.
#pragma once
#include <math.h>

#include "windows.cuh"

using Coordinate = COORDINATE;

constexpr int kTaps = 2 * RADIUS + 1, kSide = kTaps + 1;
constexpr int kResults = kTaps * kTaps, kWindow = kSide * kSide;  // of a pixel, at one level

struct Level {
    int first;  // in a plane
    int rows, columns;

    __device__ __forceinline__ Lattice lattice() const { return {first, columns, 1, rows, columns}; }
};

struct Pyramid {
    Level levels[LEVELS];
};

struct Position {
    int top = kFar, left = 0;            // of the window
    Accumulator down = 0, across = 0;  // the fractions

    Position() = default;
    // The place of x, and how far on y is.
    __device__ __forceinline__ Position(const Coordinate* at, size_t stride, int level) {
        using Wide = AccumulatorOf<Coordinate>;
        const Wide x = Wide(at[0]), y = Wide(at[stride]), shrink = Wide(1) / (1 << level);
        if (!(fabs(x) < Wide(LARGEST_COORDINATE) && fabs(y) < Wide(LARGEST_COORDINATE))) return;
        const Wide whole_x = floor(x * shrink), whole_y = floor(y * shrink);
        using Widest = decltype(Wide() + Accumulator());
        top = int(whole_y) - RADIUS, left = int(whole_x) - RADIUS;
        down = Widest(y * shrink) - whole_y, across = Widest(x * shrink) - whole_x;
    }
};

// The places of a level's windows are numbered as cells. These begin where a window first touches the level.
__device__ __forceinline__ unsigned cell_at(const Level& level, int top, int left) {
    return (top + kTaps) * (level.columns + kTaps) + left + kTaps;
}
