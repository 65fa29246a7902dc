// How Aggregate weighs the children of a cell. POOL says whether a child's value is the maximum of a window.
// The matcher sets POWER to have the results rectified, and otherwise it is 0.
#pragma once
#include "blend.cuh"
#include "level.cuh"
#include "rectify.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;

struct Averaging {
    const Level& level;
    const float* weights;  // null for ones
    Accumulator norm;

    __device__ __forceinline__ Accumulator weight(const Cell& lower) const {
        return !level.lower.has_patch(lower) ? 0 : weights ? weights[level.lower.patch(lower)] : 1;
    }
    __device__ __forceinline__ Values<Accumulator, 4> weights_of_children(const Cell& upper) const {
        return {weight(level.child(upper, 0)), weight(level.child(upper, 1)), weight(level.child(upper, 2)),
                weight(level.child(upper, 3))};
    }
    static __device__ __forceinline__ Accumulator add(const Values<Accumulator, 4>& weights, unsigned mask = 15) {
        Accumulator total = 0;
#pragma unroll
        for (int c = 0; c < 4; c++)
            if (mask >> c & 1) total += weights.at[c];
        return total;
    }
    // One over the divisor of a cell whose children in `mask` have values, or 0 if that divisor is 0.
    __device__ __forceinline__ Accumulator factor(const Values<Accumulator, 4>& weights, unsigned mask) const {
        const Accumulator total = add(weights), present = add(weights, mask);
        if (present == 0) return norm == 0 && total != 0 ? 1 / total : 0;
        if constexpr (sizeof(T) == 2) return __fdividef(__powf(__fdividef(total, present), norm), total);
        else return 1 / (present < total ? total * pow(present / total, norm) : total);
    }
    __device__ __forceinline__ Accumulator factor(const Cell& upper, unsigned mask) const {
        return factor(weights_of_children(upper), mask);
    }
};

// A cell whose divisor is 0 is a constant 0, whatever it sums and whatever gradient reaches it.
__device__ __forceinline__ Accumulator scaled(Accumulator value, Accumulator factor) {
    return factor != 0 ? value * factor : 0;
}

// How many positions along an axis of a lower map can have a value.
__device__ __forceinline__ Offset valued(Offset side) { return POOL && side ? side / 2 + 1 : side; }

// The children of upper row y, and of upper column x, that are inside the lower map.
__device__ __forceinline__ unsigned row_mask(const Level& level, Offset y) {
    return (y + 1 < valued(level.lower.rows) ? 3 : 0) | (y > 0 ? 12 : 0);
}
__device__ __forceinline__ unsigned column_mask(const Level& level, Offset x) {
    return (x + 1 < valued(level.lower.columns) ? 5 : 0) | (x > 0 ? 10 : 0);
}
