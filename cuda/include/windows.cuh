// Square windows that step over (channels, rows, columns) arrays, and span every channel. Each has a result's cell.
#pragma once
#include "index.cuh"

// Made by pycudaops.layers.index_check.Windows.struct.
struct Windows {
    Divisor channels, rows, columns, size, stride, cell_rows, cell_columns;

    __device__ __forceinline__ Index plane() const { return rows.value * columns.value; }

    // Whether a flat index into one array is in the window of `cell`, which may count on through the batch.
    __device__ __forceinline__ bool hold(long long index, Index cell) const {
        if ((unsigned long long)index >= channels.value * plane()) return false;  // A negative one becomes huge.
        if (plane() == 1) return true;
        Index rest = index;
        const Index x = divmod_in_place(rest, columns), y = divmod_in_place(rest, rows);
        const Index left = divmod_in_place(cell, cell_columns) * stride.value;
        const Index top = divmod_in_place(cell, cell_rows) * stride.value;
        return y - top < size.value && x - left < size.value;
    }
};
