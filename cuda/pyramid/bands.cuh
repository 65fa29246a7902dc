// Adds to the winners of the windows in a band of a lower map, in shared memory.
//
// A thread owns 2 * CELLS rows of two columns. Windows overlap by one row and one column, so CELLS + 1 windows can
// choose a position in those rows. The thread searches them all, so it takes turns only on the column to its left.
#pragma once
#include "level.cuh"
#include "staging.cuh"

struct Bands {
    int groups;       // of CELLS rows of cells, in a band
    int stage_bytes;  // for a band, with the row above it and the two below
    Divisor across;   // cells in a row
    Divisor count;    // in a map

    __device__ __forceinline__ int rows() const { return 2 * CELLS * groups; }

    // Both begin at the row above the band.
    template <class Element>
    __device__ __forceinline__ Staging<Element> searched(void* memory, const Element* map, const Volume& v,
                                                         int band) const {
        return part(memory, map, v, band, band ? 0 : 1, rows() + 3);
    }
    template <class Element>
    __device__ __forceinline__ Staging<Element> owned(void* memory, const Element* map, const Volume& v,
                                                      int band) const {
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
    Element values[CELLS + 1];
    int places[CELLS + 1];  // the offset in the band in bytes, plus 1 in the column to the left
    bool empty = false;     // whether a window that is not outside the map has no winner

    __device__ __forceinline__ Winners(const Bands& bands, Cell patch, int band) : cell(patch) {
        unsigned group = threadIdx.x;
        cell.x = divmod_in_place(group, bands.across), busy = group < bands.groups;
        first_row = busy ? 2 * CELLS * group : 0, cell.y = (band * bands.rows() + first_row) / 2;
    }

    // `band` starts at the row above it. Windows are clipped to `rows` and `columns`, and there are `cells` down a map.
    __device__ __forceinline__ void search(const Element* band, int width, int rows, int columns, int cells) {
        const bool exists = busy && max(2 * cell.x - 1, 0) < columns;
        const int pitch = exists ? width * sizeof(Element) : 0, start = first_row * pitch, top = 2 * cell.y - 1;
        const auto at = [&](int offset) {
            return *reinterpret_cast<const Element*>(reinterpret_cast<const char*>(band) + offset);
        };
        int offsets[3];
#pragma unroll
        for (int s = 0; s < 3; s++) offsets[s] = max(min(2 * cell.x - 1 + s, columns - 1), 0) * sizeof(Element);

        constexpr int kRows = 2 * CELLS + 3;
        Element best[kRows];
#pragma unroll
        for (int row = 0; row < kRows; row++) {
            const int line = start + row * pitch;
            best[row] = greatest<nan>(at(line + offsets[0]), at(line + offsets[1]), at(line + offsets[2]));
        }
        if (!all_within(top, kRows, rows)) {
#pragma unroll
            for (int row = 0; row < kRows; row++)
                if (!within(top + row, rows)) best[row] = Element(kLowest);
        }
#pragma unroll
        for (int k = 0; k <= CELLS; k++) {
            const Element value = values[k] = greatest<nan>(best[2 * k], best[2 * k + 1], best[2 * k + 2]);
            const int row = attains<nan>(best[2 * k], value) ? 0 : attains<nan>(best[2 * k + 1], value) ? 1 : 2;
            const int line = start + (2 * k + row) * pitch;
            const bool left = attains<nan>(at(line + offsets[0]), value);
            const bool middle = attains<nan>(at(line + offsets[1]), value);
            const bool found = nan == Nan::wins ? value != Element(kLowest) : value > Element(kLowest);
            const bool owned = k == 0 ? row > 0 : k < CELLS || row == 0;
            const int place = line + (left ? offsets[0] + (cell.x > 0) : middle ? offsets[1] : offsets[2]);
            places[k] = exists & found & owned & (cell.y + k < cells) ? place : none;
            empty |= exists & !found & (top + 2 * k < rows);
        }
    }

    // Calls add(offset in the band, k) for each window k whose winner is in this thread's rows. No two threads are
    // given one offset at once, and the order is always the same. The whole block calls this, and leaves at a barrier.
    template <class Add>
    __device__ __forceinline__ void scatter(Add add) const {
#pragma unroll
        for (int turn = 0; turn < 2; turn++) {
#pragma unroll
            for (int k = 0; k <= CELLS; k++)
                if ((places[k] & 0x80000001) == turn) add(unsigned(places[k] - turn) / sizeof(Element), k);
            __syncthreads();
        }
    }

private:
    bool busy;
    int first_row;
};

// Loads one parent for each of a thread's windows. Those that do not exist are 0.
template <class Element>
struct Parents {
    Bits<Element, 1> bits[CELLS + 1];

    __device__ __forceinline__ void load(const Element* upper, const Volume& volume, const Cell& first) {
        const bool exists = volume.has_patch(first) && within(first.x, volume.columns);
        const Element* parent = exists ? upper + volume.offset(first) : reinterpret_cast<const Element*>(&kZero);
        const int pitch = exists ? volume.columns : 0;
        if (all_within(first.y, CELLS + 1, volume.rows)) {
#pragma unroll
            for (int k = 0; k <= CELLS; k++, parent = advance(parent, 1, pitch)) bits[k] = load_input<1>(parent);
        } else {
#pragma unroll
            for (int k = 0; k <= CELLS; k++, parent = advance(parent, 1, pitch))
                bits[k] = load_input<1>(parent, within(first.y + k, volume.rows));
        }
    }
    __device__ __forceinline__ Element operator[](int k) const { return reinterpret<Element>(bits[k]); }
};
