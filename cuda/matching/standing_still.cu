// The pyramid at zero motion alone. Each map is one number there, so a level is a grid of patches.
#define WIDE_INDEX 0
#include "elements.cuh"
#include "pyramid/level.cuh"
#include "pyramid/rectify.cuh"

// Level 0: each patch against the position where it stands, or 0 if there is none. Sixteen threads share a patch.
extern "C" __global__ void correlate_in_place(const __half* __restrict__ patches, const __half* __restrict__ positions,
                                              float* __restrict__ scores, float* __restrict__ weights,
                                              const Volume volume, int depth) {
    const int patch = thread_index() / 16, member = threadIdx.x % 16;
    const int i = patch / volume.patch_columns, j = patch % volume.patch_columns;
    const Cell own{i, j, 4 * i + 2, 4 * j + 2};
    float sum = 0;
    if (volume.has(own)) {
        const __half* const first = patches + (long long)patch * depth;
        const __half* const second = positions + ((long long)own.y * volume.columns + own.x) * depth;
        for (int k = member; k < depth; k += 16) sum += float(first[k]) * float(second[k]);
    }
    for (int flip = 8; flip; flip /= 2) sum += from_lane(sum, flip);
    if (volume.has_patch(own) && member == 0) scores[patch] = rectify(sum), weights[patch] = 1;
}

// A thread owns one patch of the upper level, and takes the weighted mean of its children.
extern "C" __global__ void average_in_place(const float* __restrict__ lower, const float* __restrict__ lower_weights,
                                            float* __restrict__ upper, float* __restrict__ upper_weights,
                                            const Level level) {
    const int patch = thread_index();
    const Cell cell{patch / level.upper.patch_columns, patch % level.upper.patch_columns};
    if (!level.upper.has_patch(cell)) return;
    float sum = 0, total = 0;
    for (int c = 0; c < 4; c++)
        if (const Cell child = level.child(cell, c); level.lower.has_patch(child)) {
            const float weight = lower_weights[level.lower.patch(child)];
            sum += weight * lower[level.lower.patch(child)], total += weight;
        }
    upper[patch] = rectify(sum / fmax(total, 1.0f)), upper_weights[patch] = total;
}

// A thread owns one patch of the lower level, and adds the best of its parents, unless its own score is 0.
extern "C" __global__ void backtrack_in_place(const float* __restrict__ upper, float* __restrict__ lower,
                                              const Level level) {
    const int patch = thread_index();
    const Cell cell{patch / level.lower.patch_columns, patch % level.lower.patch_columns};
    if (!level.lower.has_patch(cell) || lower[patch] == 0) return;
    float gain = 0;
    for (int c = 0; c < 4; c++)
        if (const Cell parent = level.parent(cell, c); level.upper.has_patch(parent))
            gain = fmax(gain, upper[level.upper.patch(parent)]);
    lower[patch] += gain;
}
