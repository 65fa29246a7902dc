// One level of the correlation pyramid: how its cells and those of the volume below are related.
//
// A volume holds a map for each patch. A cell of the upper volume has four children. Along each axis a child is either
// ahead, at (patch + a, position + 1), or behind, at (patch - b, position - 1). Child c is behind along the columns if
// c & 1, and along the rows if c & 2. A set of children is a mask, with bit c for child c.
//
// The pyramid's kernels move whole rows through shared memory as one flat range, so odd sides cost little. No map's size
// is compiled in, so the levels share their compilations.
#pragma once
#include "index.cuh"
#include "maxima.cuh"

// Before nvcc 12.4, the only way to limit a kernel's registers is to promise it the block that they would allow.
#if defined(__CUDACC__) && __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 4
#define MAX_REGISTERS(count) __launch_bounds__((count) <= 64 ? 1024 : 65536 / (count) / 128 * 128)
#else
#define MAX_REGISTERS(count) __maxnreg__(count)
#endif

// What a thread reads in place of a cell that does not exist, to save a test on each load.
__device__ double kZero = 0;

struct Cell {
    Offset i, j, y, x;
};

// Whether all of the `count` numbers from `first` are in [0, limit).
__device__ __forceinline__ bool all_within(int first, int count, int limit) {
    return first >= 0 && first + count <= limit;
}
__device__ __forceinline__ bool within(Offset n, Offset count) { return Index(n) < Index(count); }

struct Volume {
    Offset patch_rows, patch_columns, rows, columns;

    __device__ __forceinline__ bool has_patch(const Cell& c) const {
        return within(c.i, patch_rows) & within(c.j, patch_columns);
    }
    __device__ __forceinline__ bool has(const Cell& c) const {
        return has_patch(c) & within(c.y, rows) & within(c.x, columns);
    }
    __device__ __forceinline__ Offset patch(const Cell& c) const { return c.i * patch_columns + c.j; }
    __device__ __forceinline__ long long map(const Cell& c) const { return (long long)patch(c) * (rows * columns); }
    __device__ __forceinline__ long long size() const { return map({patch_rows}); }
    __device__ __forceinline__ long long offset(const Cell& c) const { return map(c) + (c.y * columns + c.x); }
};

// Made by pycudaops.layers.pyramid.level.Level.struct.
struct Level {
    Volume lower, upper;
    Offset a, b;

    __device__ __forceinline__ Cell child(const Cell& of, int c) const {
        return {of.i + (c & 2 ? -b : a), of.j + (c & 1 ? -b : a), of.y + (c & 2 ? -1 : 1), of.x + (c & 1 ? -1 : 1)};
    }
    // The cell whose child c is `of`.
    __device__ __forceinline__ Cell parent(const Cell& of, int c) const {
        return {of.i - (c & 2 ? -b : a), of.j - (c & 1 ? -b : a), of.y - (c & 2 ? -1 : 1), of.x - (c & 1 ? -1 : 1)};
    }
};

// The first greatest score in a window, and where it is. A window has none if no score in it beats -inf.
template <class Accumulator>
struct Winner {
    Accumulator value = kLowest;
    Offset y = -1, x = -1;

    __device__ __forceinline__ bool exists() const { return y >= 0; }
};

// Searches the window of `cell` in a lower map, less the map's last `margin` rows and columns.
template <Nan nan, class Element>
__device__ __forceinline__ Winner<AccumulatorOf<Element>> find_winner(const Element* lower, const Volume& volume,
                                                              const Cell& cell, int margin = 0) {
    Winner<AccumulatorOf<Element>> best;
    const Element* const map = lower + volume.map(cell);
#pragma unroll
    for (int tap = 0; tap < 9; tap++) {
        const Offset y = 2 * cell.y - 1 + tap / 3, x = 2 * cell.x - 1 + tap % 3;
        if (!within(y, volume.rows - margin) || !within(x, volume.columns - margin)) continue;
        const AccumulatorOf<Element> value = map[y * volume.columns + x];
        if (beats<nan>(value, best.value)) best = {value, y, x};
    }
    return best;
}

// What Backtrack adds to the winner of `cell`: the greatest of 0 and its parents.
template <class Element>
__device__ __forceinline__ AccumulatorOf<Element> gain_of(const Element* upper, const Level& level, const Cell& cell) {
    AccumulatorOf<Element> gain = 0;
#pragma unroll
    for (int c = 0; c < 4; c++) {
        const Cell parent = level.parent(cell, c);
        const auto bits = load_input<1>(upper + level.upper.offset(parent), level.upper.has(parent));
        gain = fmax(gain, AccumulatorOf<Element>(reinterpret<Element>(bits)));
    }
    return gain;
}
