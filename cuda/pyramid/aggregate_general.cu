// Aggregate with pooling, and its gradient, for any shape.
//
// A thread owns elements of the result, and gathers all that they need.
#include "averaging.cuh"

// The axes of the result, from the last.
struct Axes {
    Index count;
    Divisor columns, rows, patch_columns;

    template <class Visit>
    __device__ __forceinline__ void for_each(Visit visit) const {
        for (Index n = thread_index(); n < count; n += Index(gridDim.x) * blockDim.x) {
            Index rest = n;
            const Offset x = divmod_in_place(rest, columns), y = divmod_in_place(rest, rows);
            const Offset j = divmod_in_place(rest, patch_columns);
            visit(n, Cell{Offset(rest), j, y, x});
        }
    }
};

__device__ __forceinline__ bool has_value(const T* lower, const Volume& volume, const Cell& child) {
    const Cell centre{child.i, child.j, 2 * child.y, 2 * child.x};
    // The centre nearly always has a value, which saves a search.
    if (volume.has(centre) && Accumulator(lower[volume.offset(centre)]) != kLowest) return true;
    return volume.has_patch(child) && find_winner<Nan::wins>(lower, volume, child).exists();
}

extern "C" __global__ void sum_weights(const float* __restrict__ weights, float* __restrict__ totals,
                                       const __grid_constant__ Level level, const Axes axes) {
    axes.for_each([&](Index n, const Cell& patch) {
        totals[n] = Averaging::add(Averaging{level, weights}.weights_of_children(patch));
    });
}

// Returns the weighted mean of the children of `cell`. value_of(child, winner) is what one of them adds.
template <class ValueOf>
__device__ __forceinline__ Accumulator mean_of_children(const Averaging& averaging, const T* lower, const Cell& cell,
                                                        ValueOf value_of) {
    const Level& level = averaging.level;
    Accumulator sum = 0;
    unsigned mask = 0;
    for (int c = 0; c < 4; c++) {
        const Cell child = level.child(cell, c);
        if (!has_value(lower, level.lower, child)) continue;
        mask |= 1 << c;
        sum += averaging.weight(child) * value_of(child, find_winner<Nan::wins>(lower, level.lower, child));
    }
    return scaled(sum, averaging.factor(cell, mask));
}

extern "C" __global__ void aggregate_gather(const T* __restrict__ lower, const float* __restrict__ weights,
                                            T* __restrict__ upper, Accumulator norm,
                                            const __grid_constant__ Level level, const Axes axes) {
    const Averaging averaging{level, weights, norm};
    const auto maximum = [](const Cell&, const Winner<Accumulator>& winner) { return winner.value; };
    axes.for_each([&](Index n, const Cell& cell) {
        const Accumulator mean = mean_of_children(averaging, lower, cell, maximum);
        upper[n] = T(POWER != 0 ? Accumulator(rectify(mean)) : mean);
    });
}

// A small change in `lower` leaves each window's winner where it is, so only the changes at the winners count.
extern "C" __global__ void aggregate_tangent(const T* __restrict__ dlower, const T* __restrict__ lower,
                                             const float* __restrict__ weights, T* __restrict__ dupper,
                                             Accumulator norm, const __grid_constant__ Level level, const Axes axes) {
    const Averaging averaging{level, weights, norm};
    const auto change = [&](const Cell& child, const Winner<Accumulator>& winner) {
        return Accumulator(dlower[level.lower.offset(Cell{child.i, child.j, winner.y, winner.x})]);
    };
    axes.for_each([&](Index n, const Cell& cell) { dupper[n] = T(mean_of_children(averaging, lower, cell, change)); });
}

// If `wanted` is not null, this runs only where it is set.
extern "C" __global__ void aggregate_backward_gather(const T* __restrict__ dupper, const T* __restrict__ lower,
                                                     const float* __restrict__ weights, T* __restrict__ out,
                                                     Blend<T> blend, Accumulator norm, const int* wanted,
                                                     const __grid_constant__ Level level, const Axes axes) {
    if (wanted && !*wanted) return;
    const Averaging averaging{level, weights, norm};
    const auto gradient_of = [&](const Cell& cell) {
        Accumulator sum = 0;
#pragma unroll 1
        for (int c = 0; c < 4; c++) {
            const Cell parent = level.parent(cell, c);
            if (!level.upper.has(parent)) continue;
            unsigned mask = 0;
#pragma unroll 1
            for (int other = 0; other < 4; other++)
                mask |= has_value(lower, level.lower, level.child(parent, other)) << other;
            sum += scaled(dupper[level.upper.offset(parent)], averaging.factor(parent, mask));
        }
        return averaging.weight(cell) * sum;
    };
    axes.for_each([&](Index n, const Cell& position) {
        Accumulator sum = 0;
        for (Offset y = position.y / 2; y <= (position.y + 1) / 2; y++)
            for (Offset x = position.x / 2; x <= (position.x + 1) / 2; x++) {
                const Cell cell{position.i, position.j, y, x};
                const auto winner = find_winner<Nan::wins>(lower, level.lower, cell);
                if (winner.y == position.y && winner.x == position.x) sum += gradient_of(cell);
            }
        blend.write(out + n, sum);
    });
}
