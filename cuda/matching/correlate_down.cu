// Backtracks from level 1 into level 0 as it is made (correlation.cuh), and keeps only the best score of each
// patch and of each 4 x 4 block of positions.
//
// A cell offers two scores: its window's winner with the gain, and the best of its own 2 x 2 positions with none.
// Between them they cover every score that can be a best one. Each is a key, so that an integer maximum also finds
// where it is, and picks the first among equals:
//
//   in a window   the float16 score << 16 | the tag,   where a score of 0 is none
//   in a warp     the score in 4.15 fixed point << 13 | (31 - patch) << 8 | the tag,   or 0 for none
//   in `bests`    that score << 32 | ~position for a patch, and ~(16 * patch + position in the block) for a block
//
// The tag is (3 - row in the window) << 6 | (63 - column in the strip).
#include "correlation.cuh"

using Best = unsigned long long;
constexpr int kBatch = 16;  // patches whose gains are in flight at once

__device__ __forceinline__ unsigned warp_maximum(unsigned key) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, key);
#else
    for (int flip = 16; flip; flip /= 2) key = max(key, __shfl_xor_sync(~0u, key, flip));
    return key;
#endif
}

// Makes keys of the scores in one row or column of a window, or zeros if it is not to be searched.
struct Stamp {
    unsigned keep, tag;
    __device__ __forceinline__ unsigned operator()(unsigned key) const { return (key & keep) | tag; }
};
__device__ __forceinline__ Stamp column_stamp(bool wanted, int column) {
    return {wanted ? 0xffff0000u : 0, wanted ? 63u - column : 0};
}
__device__ __forceinline__ Stamp row_stamp(bool wanted, int row) { return {wanted ? ~0u : 0, unsigned(3 - row) << 6}; }

__device__ __forceinline__ unsigned warp_key(unsigned key, float gain, int patch) {
    const unsigned fixed = reinterpret<unsigned>(fmin(rectified_high_half(key) + gain, 15.999f) + 256);
    return key >= 0x10000 ? fixed << 13 | (31 - patch) << 8 | (key & 0xff) : 0;
}

// The blocks of positions in a map, which leave out any remainder. Their bests follow the patches'.
struct PositionBlocks {
    const Volume& volume;

    __device__ __forceinline__ int first() const { return volume.patch_rows * volume.patch_columns; }
    __device__ __forceinline__ int columns() const { return volume.columns / 4; }
    __device__ __forceinline__ bool hold(int y, int x) const { return y / 4 < volume.rows / 4 && x / 4 < columns(); }
    __device__ __forceinline__ int holding(int y, int x) const { return first() + y / 4 * columns() + x / 4; }
    static __device__ __forceinline__ unsigned name(unsigned patch, int y, int x) {
        return ~(16 * patch + y % 4 * 4 + x % 4);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
correlate_down(const __half* __restrict__ patches, const __half* __restrict__ positions,
               const __half* __restrict__ upper, Best* bests, const __grid_constant__ Level level,
               const __grid_constant__ Sweep sweep) {
    const Volume& volume = level.lower;
    const Correlator c(sweep, volume);
    const int before = c.lane > 0, size = level.upper.rows * level.upper.columns;
    Stamp searched[3], owned[3];  // Windows leave out the map's last row and column.
#pragma unroll
    for (int s = 0; s < 3; s++) {
        searched[s] = column_stamp(c.has_cell() && within(2 * c.x - 1 + s, volume.columns - 1), 2 * c.lane - 1 + s);
        owned[s] = column_stamp(c.has_cell() && within(2 * c.x - 1 + s, volume.columns), 2 * c.lane - 1 + s);
    }
    // Lane p looks after patch p, and level 1 has one more patch in each row.
    const int own_patch = c.patch + min(c.lane, c.patches - 1);
    const Cell corner{c.patch / volume.patch_columns, c.patch % volume.patch_columns};
    const unsigned own_parent = (own_patch - c.patch + own_patch / volume.patch_columns - corner.i) * size;
    Best own_best = 0;

    c.run(patches, positions, [&](int y, const unsigned* const* rows) {
        const char* parents[4];
        unsigned strides[4];
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const Cell parent = level.parent({corner.i, corner.j, y, c.x}, n);
            strides[n] = level.upper.has(parent) ? sizeof(__half) : 0;
            parents[n] = strides[n] ? (const char*)(upper + level.upper.offset(parent)) : (const char*)&kZero;
        }
        // A winner in the row above or the column to the left may be in another block.
        const unsigned other_row = y % 2 ? 0 : 3 << 6, other_column = c.x % 2 ? 64 : 64 - 2 * c.lane;
        unsigned block_keys[4] = {}, own_key = 0;

#pragma unroll 1
        for (int first = 0; first < c.patches; first += kBatch) {
            __half gains[kBatch];
#pragma unroll
            for (int b = 0; b < kBatch; b++) {
                const size_t map = __shfl_sync(~0u, own_parent, first + b);
                const auto at = [&](int n) { return __ldg((const __half*)(parents[n] + map * strides[n])); };
                gains[b] = __hmax(__hmax(at(0), at(1)), __hmax(at(2), at(3)));
            }
#pragma unroll
            for (int b = 0; b < kBatch; b++) {
                const int p = first + b;  // One past the last patch repeats it, and loses every tie with it.
                unsigned winner = 0, plain = 0;
#pragma unroll
                for (int r = 0; r < 3; r++) {
                    const unsigned word = rows[r][p * kPatchWords], left = rows[r][p * kPatchWords - before];
                    const unsigned best = max(max(searched[0](left), searched[1](word << 16)), searched[2](word));
                    winner = max(winner, row_stamp(within(2 * y - 1 + r, volume.rows - 1), r)(best));
                    const Stamp stamp = row_stamp(2 * y - 1 + r < volume.rows, r);
                    if (r > 0) plain = max(plain, stamp(max(owned[1](word << 16), owned[2](word))));
                }
                winner = warp_key(winner, gains[b], p), plain = warp_key(plain, 0, p);
                const bool above = (winner & 0xc0) == other_row, beside = (winner & 63) == other_column;
                block_keys[0] = max(block_keys[0], plain);
#pragma unroll
                for (int n = 0; n < 4; n++)
                    if (above == n / 2 && beside == n % 2) block_keys[n] = max(block_keys[n], winner);
                const unsigned best = warp_maximum(max(winner, plain));
                if (c.lane == p) own_key = best;
            }
        }

        const auto row_of = [&](unsigned key) { return 2 * y + 2 - int(key >> 6 & 3); };
        const auto column_of = [&](unsigned key) { return c.left + 63 - int(key & 63); };
        const unsigned position = row_of(own_key) * volume.columns + column_of(own_key);
        if (own_key) own_best = max(own_best, Best(own_key >> 13) << 32 | ~position);
#pragma unroll
        for (const unsigned key : block_keys) {
            const int row = row_of(key), column = column_of(key), patch = c.patch + 31 - (key >> 8 & 31);
            const Best best = Best(key >> 13) << 32 | PositionBlocks::name(patch, row, column);
            if (const PositionBlocks blocks{volume}; key && blocks.hold(row, column))
                atomicMax(bests + blocks.holding(row, column), best);
        }
    });
    if (c.lane < c.patches) atomicMax(bests + own_patch, own_best);
}

extern "C" __global__ void clear_bests(Best* bests, unsigned count) {
    if (thread_index() < count) bests[thread_index()] = 0;
}

// A thread owns one patch or block. It gives the best score, its flat index in level 0, and for a patch whether that
// is also its block's best. If nothing was within reach, the score is 0 and the index is -1.
extern "C" __global__ void read_bests(const Best* __restrict__ bests, __half* scores, long long* pairs, bool* mutual,
                                      unsigned count, const __grid_constant__ Level level) {
    const int n = thread_index(), columns = level.lower.columns;
    if (n >= count) return;
    const PositionBlocks blocks{level.lower};
    const unsigned name = bests[n] ? ~unsigned(bests[n]) : 0;
    int patch = n, y = name / columns, x = name % columns;
    if (const int block = n - blocks.first(); block >= 0) {
        patch = name / 16;
        y = block / blocks.columns() * 4 + name % 16 / 4, x = block % blocks.columns() * 4 + name % 4;
    } else {
        mutual[n] =
            bests[n] && blocks.hold(y, x) && unsigned(bests[blocks.holding(y, x)]) == PositionBlocks::name(n, y, x);
    }
    scores[n] = __float2half(unsigned(bests[n] >> 32) / 32768.0f);
    pairs[n] = bests[n] ? level.lower.offset({0, patch, y, x}) : -1;
}
