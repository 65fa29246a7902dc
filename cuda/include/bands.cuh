// Adds to the winners of the windows in a band of a lower map, in shared memory.
//
// A thread owns 2 * CELLS rows of two columns. Windows overlap by one row and one column, so CELLS + 1 windows can choose
// a position in those rows. The thread searches them all, which leaves only the column to its left to take turns on.
#pragma once
#include "pyramid.cuh"
#include "staging.cuh"

struct Bands {
    int groups;       // of CELLS rows of cells, in a band
    int stage_bytes;  // for a band, with the row above it and the two below
    Divisor across;   // cells in a row
    Divisor count;    // in a map

    __device__ __forceinline__ int rows() const { return 2 * CELLS * groups; }

    // Both begin at the row above the band.
    template <class Element>
    __device__ __forceinline__ Staging<Element> searched(void* memory, const Element* map, const Volume& v, int band) const {
        return part(memory, map, v, band, band ? 0 : 1, rows() + 3);
    }
    template <class Element>
    __device__ __forceinline__ Staging<Element> owned(void* memory, const Element* map, const Volume& v, int band) const {
        return part(memory, map, v, band, 1, rows() + 1);
    }

private:
    template <class Element>
    __device__ __forceinline__ Staging<Element> part(void* memory, const Element* map, const Volume& v, int band,
                                                     int from, int to) const {
        const int top = band * rows() - 1;
        return {memory, map + top * v.columns, from * v.columns, min(to, v.rows - top) * v.columns};
    }
};

// One thread's windows. The first is that of `cell`, and the rest are below it.
template <Nan nan, class Element>
struct Winners {
    static constexpr int none = -1;
    Cell cell;
    SumOf<Element> values[CELLS + 1];
    int places[CELLS + 1];  // twice the offset in the band, plus 1 in the column to the left
    bool empty = false;     // whether a window that is not outside the map has no winner

    __device__ __forceinline__ Winners(const Bands& bands, Cell patch, int band) : cell(patch) {
        unsigned group = threadIdx.x;
        cell.x = peel(group, bands.across), busy = group < bands.groups;
        first_row = busy ? 2 * CELLS * group : 0, cell.y = (band * bands.rows() + first_row) / 2;
    }

    // `band` starts at the row above it. Windows are clipped to `rows` and `columns`, and there are `cells` down a map.
    __device__ __forceinline__ void search(const Element* band, int pitch, int rows, int columns, int cells) {
        const unsigned limit = busy && max(2 * cell.x - 1, 0) < columns ? rows : 0;
        const int start = first_row * pitch;
        int offsets[3];
#pragma unroll
        for (int s = 0; s < 3; s++) offsets[s] = start + max(min(2 * cell.x - 1 + s, columns - 1), 0);

        SumOf<Element> best[2 * CELLS + 3];
        int place[2 * CELLS + 3];
#pragma unroll
        for (int row = 0; row < 2 * CELLS + 3; row++) {
            const Element* const line = band + row * pitch;
            best[row] = line[offsets[0]], place[row] = 2 * offsets[0] + (cell.x > 0);
            if (nan == Nan::loses) best[row] = fmax(best[row], SumOf<Element>(kLowest));
#pragma unroll
            for (int s = 1; s < 3; s++) challenge(best[row], place[row], line[offsets[s]], 2 * offsets[s]);
            place[row] += 2 * row * pitch;
            if (unsigned(2 * cell.y - 1 + row) >= limit) best[row] = kLowest;
        }
#pragma unroll
        for (int k = 0; k <= CELLS; k++) {
            values[k] = best[2 * k], places[k] = place[2 * k];
#pragma unroll
            for (int r = 1; r < 3; r++) challenge(values[k], places[k], best[2 * k + r], place[2 * k + r]);
            empty |= values[k] == kLowest && unsigned(max(2 * (cell.y + k) - 1, 0)) < limit;
            if (values[k] == kLowest || cell.y + k >= cells) places[k] = none;
        }
        if (places[0] < 2 * (start + pitch)) places[0] = none;
        if (places[CELLS] >= 2 * (start + (2 * CELLS + 1) * pitch)) places[CELLS] = none;
    }

    // Calls add(offset in the band, k) for each window k whose winner is in this thread's rows. No two threads are given
    // one offset at once, and the order is always the same. The whole block calls this, and leaves at a barrier.
    template <class Add>
    __device__ __forceinline__ void scatter(Add add) const {
#pragma unroll
        for (int turn = 0; turn < 2; turn++) {
#pragma unroll
            for (int k = 0; k <= CELLS; k++)
                if ((places[k] & 0x80000001) == turn) add(places[k] >> 1, k);
            __syncthreads();
        }
    }

private:
    bool busy;
    int first_row;

    static __device__ __forceinline__ void challenge(SumOf<Element>& best, int& place, SumOf<Element> value, int at) {
        if (beats<nan>(value, best)) best = value, place = at;
    }
};

// Loads one parent for each of a thread's windows. Those that do not exist are 0.
template <class Element>
__device__ __forceinline__ void load_parents(const Element* upper, const Volume& volume, const Cell& first,
                                             SumOf<Element>* parents) {
    const unsigned limit = volume.has_patch(first) && within(first.x, volume.columns) ? volume.rows : 0;
    const Element* const top = upper + volume.offset(first);
#pragma unroll
    for (int k = 0; k <= CELLS; k++)
        widen<Element, 1>(load_input<1>(advance(top, k, volume.columns), unsigned(first.y + k) < limit), parents + k);
}
