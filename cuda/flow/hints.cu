// What comes before and after the matcher, whose matches are the search's hints.
#include "grid.cuh"

// A thread owns one pixel of the result, each of which is 1 + `excess` of the level's pixels wide.
extern "C" __global__ void shrink_grey(const Pixel* __restrict__ in, float* __restrict__ out, const Size size,
                                       float excess, const Grid grid) {
    const Point at = grid.thread();
    if (!grid.size.has(at.y, at.x)) return;
    const float4 pixel = pixel_at(size.own(in), at, (at.x + 0.5f) * excess, (at.y + 0.5f) * excess);
    grid.size.own(out)(at.y, at.x) = pixel.w / kSteps;
}

// A thread owns one patch. It gives both ends of the patch's match as (x, y), or NOWHERE unless enough of the matches
// around it move alike. `pairs` has `stride` indices into level 0 for each pair of images.
extern "C" __global__ void keep_consistent(const long long* __restrict__ pairs, const bool* __restrict__ mutual,
                                           int2* __restrict__ ends, int stride, const Size positions, const Grid grid) {
    const auto [i, j] = grid.thread();
    if (!grid.size.has(i, j)) return;
    const auto motion_of = [&](int row, int column) {
        const int patch = row * grid.size.columns + column;
        const int place =
            pairs[(long long)blockIdx.y * stride + patch] - (long long)patch * positions.rows * positions.columns;
        return int2{place % positions.columns - (4 * column + 2), place / positions.columns - (4 * row + 2)};
    };
    const int2 own = motion_of(i, j);
    int around = 0, alike = 0;
    for (int row = i - 2; row <= i + 2; row++)
        for (int column = j - 2; column <= j + 2; column++)
            if (grid.size.has(row, column) && grid.size.own(mutual)(row, column)) {
                const int2 other = motion_of(row, column);
                around++, alike += abs(other.x - own.x) + abs(other.y - own.y) <= ALIKE;
            }
    const bool kept = grid.size.own(mutual)(i, j) && alike >= FEWEST && 3 * alike >= around;
    grid.size.own(ends)(i, j) = kept ? int2{4 * j + 2, 4 * i + 2} : int2{NOWHERE, 0};
    grid.size.plane(ends, gridDim.y + blockIdx.y)(i, j) =
        kept ? int2{4 * j + 2 + own.x, 4 * i + 2 + own.y} : int2{NOWHERE, 0};
}

// SHARERS adjacent threads share a cell of 2 x 2 positions, so `grid` has that many columns for each. They give the
// motion of the nearest match, the first among equals.
extern "C" __global__ void nearest_match(const int2* __restrict__ ends, int2* __restrict__ hints, const Size patches,
                                         const Grid grid) {
    const Point thread = grid.thread();
    const int y = thread.y, x = thread.x / SHARERS;
    const int2* const starts = patches.own(ends).data;
    unsigned long long nearest_key = ~0ull;  // the squared distance, and then the match
#pragma unroll 4
    for (int n = thread.x % SHARERS; n < patches.rows * patches.columns; n += SHARERS) {
        const unsigned dx = starts[n].x - (2 * x + 1), dy = starts[n].y - (2 * y + 1);
        nearest_key = min(nearest_key, (unsigned long long)(dx * dx + dy * dy) << 32 | n);
    }
    for (int flip = SHARERS / 2; flip; flip /= 2) nearest_key = min(nearest_key, from_lane(nearest_key, flip));
    if (!grid.size.has(thread.y, thread.x) || thread.x % SHARERS) return;

    const int2 start = starts[unsigned(nearest_key)], end = patches.opposite(ends).data[unsigned(nearest_key)];
    const int2 hint{end.x - start.x, end.y - start.y};
    Size{grid.size.rows, grid.size.columns / SHARERS}.own(hints)(y, x) = start.x == NOWHERE ? int2{} : hint;
}
