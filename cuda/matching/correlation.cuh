// Makes level 0 of the pyramid a few rows at a time, in shared memory, and never stores it.
//
// A warp keeps the descriptors of kPatches patches in registers. Its block goes down a strip of 64 positions, whose
// descriptors pass through shared memory a row at a time. Each warp keeps its last three rows of scores, which are the
// windows of one row of cells. Lane l then stands for one cell in every patch's map, and its word in a row holds
// columns 2x and 2x + 1. Lane 0 only supplies the column to the left of lane 1's.
//
// With LIMITED, each warp makes only the rows that one of its patches can reach, and masks only those that one cannot
// reach wholly.
#pragma once
#define WIDE_INDEX 0
#include "pyramid/level.cuh"
#include "pyramid/rectify.cuh"
#include "reach.cuh"
#include "shared.cuh"
#include "staging.cuh"
#include "tensor_cores.cuh"

constexpr int kPatches = 16 * TILES, kSteps = DEPTH / 16;
constexpr int kStageBytes = 64 * DEPTH * sizeof(__half);
constexpr int kPatchWords = PATCH_WORDS;
static_assert(2 * kStageBytes + THREADS / 32 * kPatches * kPatchWords * sizeof(unsigned) == MOST_SHARED_BYTES,
              "the plan's layout of shared memory must be this one: two stages, and then each warp's scores");
static_assert(STRIP_CELLS == 31, "every lane but the first has a cell");
static_assert(kPatchWords >= 3 * 32, "a patch keeps three rows of scores");
static_assert(DEPTH % 32 == 16, "so that rows of descriptors start on different banks");

struct Sweep {
    int first_patch, patches;  // of this launch
    int rows, columns;         // of cells in a map
    int rows_each;             // for a block
    Divisor groups, strips;    // of a block's patches, and of STRIP_CELLS columns
    long long squared_reach;   // with LIMITED
    Divisor interleave;        // with LIMITED: how many blocks take turns, a warp's patches at a time
};

// One warp's part. Scores are not yet raised to their power. They are clipped at the least float16 above 0, which
// leaves 0 to stand for a position out of reach. Rows outside the map hold that least score, and columns outside it
// anything.
struct Correlator {
    const Sweep& sweep;
    const Volume& volume;
    int lane, patch, patches, left, x;  // `patch` is the first, counted in this launch
    Span band, cells;                   // the block's rows of cells, and those of them that this warp makes
    Reach reach;                        // of patch number `lane`
    Span whole_rows;                    // where each of this warp's patches reaches the whole strip

    __device__ __forceinline__ Correlator(const Sweep& sweep, const Volume& volume)
        : sweep(sweep), volume(volume), lane(threadIdx.x % 32) {
        unsigned block = blockIdx.x;
        unsigned group = divmod_in_place(block, sweep.groups);
        const unsigned turn = LIMITED ? divmod_in_place(group, sweep.interleave) : 0;
        patch =
            ((group * (blockDim.x / 32) + threadIdx.x / 32) * (LIMITED ? sweep.interleave.value : 1) + turn) * kPatches;
        patches = min(sweep.patches - patch, kPatches);
        left = 2 * (int(divmod_in_place(block, sweep.strips)) * STRIP_CELLS - 1);
        x = left / 2 + lane;
        const int top = block * sweep.rows_each;
        band = cells = {top, min(top + sweep.rows_each, sweep.rows) - 1};
        if (LIMITED) {
            const int own = sweep.first_patch + min(patch + lane % kPatches, sweep.patches - 1);
            reach = {own / volume.patch_columns * 4 + 2, own % volume.patch_columns * 4 + 2, sweep.squared_reach};
            const int last = min(left + 63, volume.columns - 1);
            const Span rows = reach.rows(max(max(left - reach.x, reach.x - last), 0)).warp_union();
            whole_rows = reach.rows(max(reach.x - left, last - reach.x)).warp_intersection();
            cells = {max(band.first, rows.first >> 1), min(band.last, (rows.last + 1) >> 1)};
            if (patches <= 0 || cells.first > cells.last) cells = {kFar, -kFar};
        }
    }

    __device__ __forceinline__ bool has_cell() const { return lane > 0 && x < sweep.columns; }

    // Calls finish(y, rows) for each row in `cells`. rows[r][p * kPatchWords] is this lane's word for patch p.
    template <class Finish>
    __device__ __forceinline__ void run(const __half* patch_descriptors, const __half* position_descriptors,
                                        Finish finish) const {
        char* const stages = reinterpret_cast<char*>(shared_memory);
        unsigned* const scores =
            reinterpret_cast<unsigned*>(stages + 2 * kStageBytes) + threadIdx.x / 32 * kPatches * kPatchWords;
        const Span wanted = LIMITED ? cells_of_block(reinterpret_cast<Span*>(stages + 2 * kStageBytes)) : band;
        if (wanted.first > wanted.last) return;
        const int first = 2 * wanted.first - 1, last = 2 * wanted.last + 1;
        const auto request = [&](int row) {
            const int from = max(left, 0), to = min(left + 64, volume.columns);
            const __half* const start = position_descriptors + ((long long)row * volume.columns + from) * DEPTH;
            if (row <= last && within(row, volume.rows)) {
                const unsigned bytes = (to - from) * DEPTH * 2, offset = (from - left) * DEPTH * 2;
                Request<uint4>{(const char*)start, bytes, offset}.send(stages + (row & 1) * kStageBytes);
            }
            commit_copies();
        };
        request(first);

        const int group = lane / 4, member = lane % 4;
        uint2 own[2 * TILES][kSteps];
#pragma unroll
        for (int t = 0; t < 2 * TILES; t++) {
            const long long number = sweep.first_patch + min(patch + 8 * t + group, sweep.patches - 1);
#pragma unroll
            for (int k = 0; k < kSteps; k++)
                own[t][k] = load_input<4>(patch_descriptors + number * DEPTH + 16 * k + 4 * member);
        }

        for (int row = first, slot = 0; row <= last; row++, slot = (slot + 1) % 3) {
            wait_for_copies();
            __syncthreads();
            request(row + 1);
            if (patches <= 0 || (LIMITED && !Span{2 * cells.first - 1, 2 * cells.last + 1}.has(row))) continue;
            const __half* const positions = reinterpret_cast<__half*>(stages + (row & 1) * kStageBytes);
#pragma unroll 1
            for (int start = 0; start < 64; start += 32)
                multiply(own, positions + (start + group) * DEPTH + 4 * member,
                         within(row, volume.rows) && left + start < volume.columns,
                         scores + group * kPatchWords + 32 * slot + start / 2 + member);
            if (LIMITED && !whole_rows.has(row)) mask(row, scores + group * kPatchWords + 32 * slot + member);
            if (row == 2 * cells.first - 1 || row % 2 == 0) continue;
            __syncwarp();
            const unsigned* const rows[3] = {scores + 32 * ((slot + 1) % 3) + lane,
                                             scores + 32 * ((slot + 2) % 3) + lane, scores + 32 * slot + lane};
            finish(row / 2, rows);
        }
    }

private:
    // Returns the union of the warps' `cells`. `spans` is overwritten only after the next barrier.
    __device__ __forceinline__ Span cells_of_block(Span* spans) const {
        if (lane == 0) spans[threadIdx.x / 32] = cells;
        __syncthreads();
        return spans[lane % (blockDim.x / 32)].warp_union();
    }

    // Clears the scores that this lane has just stored, where they are out of reach.
    __device__ __forceinline__ void mask(int row, unsigned* scores) const {
        __syncwarp();  // The words were stored as another type, so the compiler might otherwise store them last.
        const Span span = reach.columns(row);
        const int before = max(span.first - left, 0), after = max(left + 63 - span.last, 0);
        const unsigned long long reached = before + after < 64 ? ~0ull >> (before + after) << before : 0;
        const unsigned partial = __ballot_sync(~0u, before || after);
#pragma unroll
        for (int t = 0; t < 2 * TILES; t++) {
            if (!(partial >> 8 * t & 0xff)) continue;
            const int first_column = 2 * (lane % 4);
            const unsigned long long bits = __shfl_sync(~0u, reached, 8 * t + lane / 4) >> first_column;
            unsigned short* const halves = reinterpret_cast<unsigned short*>(scores + 8 * t * kPatchWords);
#pragma unroll
            for (int n = 0; n < 16; n++)
                if (const int offset = n / 2 * 8 + n % 2; !(bits >> offset & 1)) halves[offset] = 0;
        }
    }

    // Scores this warp's patches at 32 positions.
    static __device__ __forceinline__ void multiply(const uint2 (&own)[2 * TILES][kSteps], const __half* positions,
                                                    bool wanted, unsigned* scores) {
        float sums[TILES][4][4] = {};
        if (wanted) {
#pragma unroll
            for (int k = 0; k < kSteps; k++)
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    const uint2 right = load<4>(positions + 8 * n * DEPTH + 16 * k);
#pragma unroll
                    for (int t = 0; t < TILES; t++) multiply_add(sums[t][n], own[2 * t][k], own[2 * t + 1][k], right);
                }
        }
#pragma unroll
        for (int t = 0; t < 2 * TILES; t++)
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const float* const pair = sums[t / 2][n] + 2 * (t % 2);
                const __half2 clipped = __hmax2(__floats2half2_rn(pair[0], pair[1]), reinterpret<__half2>(0x00010001u));
                scores[8 * t * kPatchWords + 4 * n] = reinterpret<unsigned>(clipped);
            }
    }
};

// Scores that are not negative compare as their bits do, so one in a word's high half can carry a tag in the low.
__device__ __forceinline__ float rectified_high_half(unsigned word) {
    return rectify(__half2float(reinterpret<__half>((unsigned short)(word >> 16))));
}
