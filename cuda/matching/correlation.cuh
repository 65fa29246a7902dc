// Makes level 0 of the pyramid a few rows at a time, in shared memory, and never stores it.
//
// A warp keeps the descriptors of kPatches patches in registers. Its block goes down a strip of 64 positions, whose
// descriptors pass through shared memory a row at a time. Each warp keeps its last three rows of scores, which are the
// windows of one row of cells. Lane l then stands for one cell in every patch's map, and its word in a row holds
// columns 2x and 2x + 1. Lane 0 only supplies the column to the left of lane 1's.
#pragma once
#include "pyramid/level.cuh"
#include "pyramid/rectify.cuh"
#include "staging.cuh"
#include "tensor_cores.cuh"

constexpr int kPatches = 16 * TILES, kSteps = DEPTH / 16;
constexpr int kStageBytes = 64 * DEPTH * sizeof(__half);
constexpr int kPatchWords = PATCH_WORDS;
static_assert(STRIP_CELLS == 31, "every lane but the first has a cell");
static_assert(kPatchWords >= 3 * 32, "a patch keeps three rows of scores");
static_assert(DEPTH % 32 == 16, "so that rows of descriptors start on different banks");

extern __shared__ uint4 shared_memory[];

struct Sweep {
    int first_patch, patches;  // of this launch
    int rows, columns;         // of cells in a map
    int rows_each;             // for a block
    Divisor groups, strips;    // of a block's patches, and of STRIP_CELLS columns
};

// One warp's part. Scores are clipped at 0, but not yet raised to their power. Rows outside the map are 0, and columns
// outside it hold anything.
struct Correlator {
    const Sweep& sweep;
    int lane, patch, patches, left, x, top;  // `patch` is the first, counted in this launch

    __device__ __forceinline__ explicit Correlator(const Sweep& sweep) : sweep(sweep), lane(threadIdx.x % 32) {
        unsigned block = blockIdx.x;
        patch = (divmod_in_place(block, sweep.groups) * (blockDim.x / 32) + threadIdx.x / 32) * kPatches;
        patches = min(sweep.patches - patch, kPatches);
        left = 2 * (int(divmod_in_place(block, sweep.strips)) * STRIP_CELLS - 1);
        x = left / 2 + lane, top = block * sweep.rows_each;
    }

    __device__ __forceinline__ bool has_cell() const { return lane > 0 && x < sweep.columns; }

    // Calls finish(y, rows) for each row of cells. rows[r][p * kPatchWords] is this lane's word for patch p.
    template <class Finish>
    __device__ __forceinline__ void run(const __half* patch_descriptors, const __half* position_descriptors,
                                        const Volume& volume, Finish finish) const {
        char* const stages = reinterpret_cast<char*>(shared_memory);
        unsigned* const scores =
            reinterpret_cast<unsigned*>(stages + 2 * kStageBytes) + threadIdx.x / 32 * kPatches * kPatchWords;
        const int first = 2 * top - 1, last = 2 * min(top + sweep.rows_each, sweep.rows) - 1;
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
            if (patches <= 0) continue;
            const __half* const positions = reinterpret_cast<__half*>(stages + (row & 1) * kStageBytes);
#pragma unroll 1
            for (int start = 0; start < 64; start += 32)
                multiply(own, positions + (start + group) * DEPTH + 4 * member,
                         within(row, volume.rows) && left + start < volume.columns,
                         scores + group * kPatchWords + 32 * slot + start / 2 + member);
            if (row == first || row % 2 == 0) continue;
            __syncwarp();
            const unsigned* const rows[3] = {scores + 32 * ((slot + 1) % 3) + lane,
                                             scores + 32 * ((slot + 2) % 3) + lane, scores + 32 * slot + lane};
            finish(row / 2, rows);
        }
    }

private:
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
                const __half2 clipped = __hmax2(__floats2half2_rn(pair[0], pair[1]), __floats2half2_rn(0, 0));
                scores[8 * t * kPatchWords + 4 * n] = reinterpret<unsigned>(clipped);
            }
    }
};

// Scores that are not negative compare as their bits do, so one in a word's high half can carry a tag in the low.
__device__ __forceinline__ float rectified_high_half(unsigned word) {
    return rectify(__half2float(reinterpret<__half>((unsigned short)(word >> 16))));
}
