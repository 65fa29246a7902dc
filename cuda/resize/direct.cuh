// Resizing and its gradient with no tiles: a thread sums over the whole box of its result's taps.
//
// This serves where tiles would gain nothing or not fit: if the results are few or skip most of the sources, or if one
// of them has more taps than shared memory holds.
#pragma once
#include "arrays.cuh"

using Sums = Values<Real, COPIES * PIECE>;

// Returns the weighted sum of term(source) over the sources of result j.
template <class Term>
__device__ __forceinline__ Sums sum_along(const Axis& axis, int j, Term term) {
    Sums sums;
#pragma unroll
    for (Real& sum : sums.at) sum = kEmptySum;
    axis.for_each_source(j, [&](int i, Real weight) {
        const Sums terms = term(i);
#pragma unroll
        for (int n = 0; n < COPIES * PIECE; n++)
            sums.at[n] = weight != 0 ? fma(weight, terms.at[n], sums.at[n]) : sums.at[n];
    });
    return sums;
}

// An item is a piece, a column, a row, a plane and a group of images, with the fastest first.
struct Boxes {
    Axis depth, down, across;
    Divisor pieces, columns, rows, planes;
    Index items;
};

// A thread owns PIECE channels of one result, in COPIES images.
__device__ __forceinline__ void sum_boxes(const T* source, T* result, const Blend<T>& blend, const Arrays& arrays,
                                          const Boxes& boxes) {
    Index group = thread_index();
    if (group >= boxes.items) return;
    const Index channels = PLANAR ? 1 : arrays.channels;
    const Index channel = PLANAR ? 0 : divmod_in_place(group, boxes.pieces) * PIECE;
    const int column = divmod_in_place(group, boxes.columns), row = divmod_in_place(group, boxes.rows);
    const int plane = VOLUME ? divmod_in_place(group, boxes.planes) : 0;
    const Pitches &in = arrays.source, &out = arrays.result;
    const Index image = arrays.first_image(group);

    const auto sum_of_plane = [&](int z) {
        return sum_along(boxes.down, row, [&](int y) {
            return sum_along(boxes.across, column, [&](int x) {
                const Index at = image * in.image + z * in.plane + y * in.row + (x * channels + channel) * sizeof(T);
                Sums values;
#pragma unroll
                for (int c = 0; c < COPIES; c++)
                    widen<T, PIECE>(load_input<PIECE>(after(source, at + c * in.image)), values.at + c * PIECE);
                return values;
            });
        });
    };
    const Sums sums = VOLUME ? sum_along(boxes.depth, plane, sum_of_plane) : sum_of_plane(0);
    result = after(result + (column * channels + channel), image * out.image + plane * out.plane + row * out.row);
#pragma unroll
    for (int c = 0; c < COPIES; c++) blend.write<PIECE>(after(result, c * out.image), sums.at + c * PIECE);
}
