// A block's tile of the result, and the middle array, which holds it in shared memory between the two filters.
#pragma once
#include "arrays.cuh"
#include "table.cuh"

constexpr int kVector = 16 / sizeof(Real);  // the values in the widest access to shared memory

// The middle array keeps the COPIES images of an element side by side, as a cell, so that one access moves them all.
constexpr int kCell = COPIES == 3 ? 4 : COPIES;

// Each row has a vector of zeros at this offset. A tap whose weight is 0 reads that, so that a NaN in its own place
// goes no further.
constexpr int kZeros = 0;

// Returns where an element lies in its row, in bytes. Neighbouring threads often access every second or fourth cell, so
// a gap after every eighth spreads them over all the banks.
__device__ __forceinline__ int cell_offset(int element) {
    return 16 + (kCell == kVector ? element + (element >> 3) : element) * kCell * int(sizeof(Real));
}

// How a block's threads share the work of one filter. An item is a piece, a lane across, a lane down and a plane, with
// the fastest first. Its thread walks down the tile, from its lane's row, in strides of all the lanes.
struct Lanes {
    Divisor across, down;
    unsigned items;
};

struct Tiling {
    Cut depth, down, across;  // Without a VOLUME, `depth` only says how many groups of images a tile holds.
    Divisor slices;           // of the channels. There are several only if PIECE is more than 1.
    Divisor pieces;           // in a slice
    int groups;               // of images, that a block goes through with the same tables
    int source_width;         // the elements in one access to a row of the source: 1 or kVector
    int result_width;         // and the pieces in one to a row of the result
    unsigned middle;          // where the middle array starts in shared memory
    int middle_row, middle_plane;  // its pitches, in bytes
    Lanes fetching, filtering_down, filtering_across;

    __device__ __forceinline__ int slice() const { return PLANAR ? 1 : int(pieces.value) * PIECE; }
};

struct Tile {
    const Arrays& arrays;
    const Tiling& tiling;
    const Table &depth, &down, &across;
    int channels;  // in this slice
    Span reading;  // the part of each row of the source that it reads: columns, or if PIECE is 1, elements
    Index group;   // of images: the first
    int planes;    // Those of a VOLUME have taps. Otherwise each is a group of images.

    __device__ __forceinline__ Index plane_offset(const Pitches& pitches, int plane, int z) const {
        return VOLUME ? arrays.first_image(group) * pitches.image + z * pitches.plane
                      : arrays.first_image(group + plane) * pitches.image;
    }
    __device__ __forceinline__ Real* middle_row(int plane, int row) const {
        return shared_array<Real>(tiling.middle + plane * tiling.middle_plane + row * tiling.middle_row);
    }

    // Calls walk(plane, row, lane across, channel) for each of this thread's items that starts inside the tile.
    template <class Walk>
    __device__ __forceinline__ void for_each_item(const Lanes& lanes, Walk walk) const {
#pragma unroll 1
        for (unsigned item = threadIdx.x; item < lanes.items; item += blockDim.x) {
            unsigned plane = item;
            const int channel = PIECE > 1 ? divmod_in_place(plane, tiling.pieces) * PIECE : 0;
            const int lane = divmod_in_place(plane, lanes.across), row = divmod_in_place(plane, lanes.down);
            if (int(plane) < planes && row < down.results.count && channel < channels) walk(plane, row, lane, channel);
        }
    }
};
