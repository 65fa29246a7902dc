// Which pixels a block and its warps own, and how their values move between shared memory and an image.
//
// A warp owns a tile of 16 pixels, which are SPACING apart so that their dilated windows fall on the same pixels. A
// block's tiles lie side by side. They take PHASES adjacent columns in turn, so that rows are written in runs.
#pragma once
#include "divide.cuh"
#include "products.cuh"

constexpr int kTileRows = TILE_ROWS, kTileColumns = 16 / kTileRows;
constexpr int kThreads = 32 * WARPS, kBlockColumns = WARPS * kTileColumns;
constexpr int kSlots = 16 * WARPS;  // The block's pixels are numbered row by row.

// How the grid is numbered. The `parts` of one block's pixels come first, so that they run together and share L2. Work
// whose pieces differ in length is cut into `rounds` instead, with the longest first, so that no long one starts late.
struct Tiling {
    int rows, columns;
    Divisor parts, across, down, rounds;
};

struct Pixel {
    int slot, y, x;
    bool is_real;
};

struct Block {
    const Tiling& tiling;
    unsigned image;
    int part, round, top, left;

    __device__ __forceinline__ explicit Block(const Tiling& tiling) : tiling(tiling), image(blockIdx.x) {
        constexpr unsigned kStarts = SPACING_X / PHASES;
        part = divmod_in_place(image, tiling.parts);
        const unsigned across = divmod_in_place(image, tiling.across), down = divmod_in_place(image, tiling.down);
        round = divmod_in_place(image, tiling.rounds);
        left = across / kStarts * (kBlockColumns * kStarts) + across % kStarts * PHASES;
        top = down / SPACING_Y * (kTileRows * SPACING_Y) + down % SPACING_Y;
    }

    __device__ __forceinline__ Pixel at(unsigned slot) const {
        const unsigned column = slot % kBlockColumns;
        const int y = top + slot / kBlockColumns * SPACING_Y, x = left + column / PHASES * SPACING_X + column % PHASES;
        return {int(slot), y, x, y < tiling.rows && x < tiling.columns};
    }

    // Pixel `n` of this warp's tile.
    __device__ __forceinline__ Pixel in_tile(unsigned n) const {
        const unsigned warp = threadIdx.x / 32 % WARPS;
        const unsigned column = (warp / PHASES * kTileColumns + n % kTileColumns) * PHASES + warp % PHASES;
        return at(n / kTileColumns * kBlockColumns + column);
    }
    // The two whose products this lane holds.
    __device__ __forceinline__ Pixel own(int r) const { return in_tile(lane_group() + 8 * r); }

    // The place of a channel of a pixel, in an image of the tiling's size.
    __device__ __forceinline__ size_t place(int channel, int y, int x, int channels) const {
        const size_t pixels = tiling.rows * tiling.columns, pixel = y * tiling.columns + x;
        return PLANAR ? (size_t(image) * channels + channel) * pixels + pixel
                      : (image * pixels + pixel) * channels + channel;
    }

    // Calls visit(pixel, first, step) so that each thread can take every `step`th channel of a pixel from `first`, and
    // adjacent threads are then adjacent in memory.
    template <class Visit>
    __device__ __forceinline__ void share_out(Visit visit) const {
#if PLANAR
        visit(at(threadIdx.x % kSlots), int(threadIdx.x / kSlots), kThreads / kSlots);
#else
#pragma unroll 1
        for (unsigned slot = threadIdx.x / 8; slot < kSlots; slot += kThreads / 8)
            visit(at(slot), int(threadIdx.x % 8), 8);
#endif
    }

    // Stores value(slot, k) in the channels from `first_channel`, for k below `count`.
    template <class Element, class Value>
    __device__ __forceinline__ void write(Element* out, int channels, int first_channel, int count, Value value) const {
        share_out([&](Pixel pixel, int first, int step) {
            if (!pixel.is_real) return;
            Element* to = out + place(first_channel + first, pixel.y, pixel.x, channels);
            const size_t stride = PLANAR ? size_t(tiling.rows * tiling.columns) * step : step;
#pragma unroll 4
            for (int k = first; k < count; k += step, to += stride) *to = value(pixel.slot, k);
        });
    }
};
