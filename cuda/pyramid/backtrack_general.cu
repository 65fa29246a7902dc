// Backtrack, for any shape.
//
// A block owns the positions under one tile of cells. The windows around a tile's edge also hold its neighbours'
// positions, so a first launch saves their winners. The second searches the other windows, and then each position
// takes the gains of the windows that chose it.
#include "level.cuh"
#include "shared.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;
constexpr int kNoWinner = 9;

struct Tiles {
    Index count;
    int rows, columns;  // of cells. One more of each can choose a position in the tile.
    Divisor across, down, patch_columns;

    __device__ __forceinline__ int side_bytes() const { return across.value > 1 ? 2 * (rows + 1) : 0; }
    __device__ __forceinline__ int edge_bytes() const { return side_bytes() + (down.value > 1) * 2 * (columns + 1); }

    // Where the winner of a cell is saved, or -1 if it is not on an edge.
    __device__ __forceinline__ int edge_slot(int r, int s) const {
        if (across.value > 1 && (s == 0 || s == columns)) return 2 * r + (s > 0);
        return down.value > 1 && (r == 0 || r == rows) ? side_bytes() + 2 * s + (r > 0) : -1;
    }
};

struct Shared {
    unsigned gains, taps;
};

extern "C" __global__ void __launch_bounds__(256)
backtrack_tiles(const T* __restrict__ upper, T* lower, unsigned char* edges, int saving, int margin,
                const __grid_constant__ Level level, const Tiles tiles, const Shared shared) {
    const int pitch = tiles.columns + 1, cells = (tiles.rows + 1) * pitch;
    Accumulator* const gains = shared_array<Accumulator>(shared.gains);
    unsigned char* const taps = shared_array<unsigned char>(shared.taps);  // of each winner in its window

    for (Index tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
        Index rest = tile;
        const Offset left = divmod_in_place(rest, tiles.across) * tiles.columns;
        const Offset top = divmod_in_place(rest, tiles.down) * tiles.rows;
        const Offset j = divmod_in_place(rest, tiles.patch_columns), i = rest;
        unsigned char* const saved = edges + tile * tiles.edge_bytes();

        for (int n = threadIdx.x; n < cells; n += blockDim.x) {
            const Cell cell{i, j, top + n / pitch, left + n % pitch};
            const int slot = tiles.edge_slot(n / pitch, n % pitch);
            const auto search = [&]() -> int {
                if (cell.y >= level.upper.rows || cell.x >= level.upper.columns) return kNoWinner;
                const auto winner = find_winner<Nan::loses>(lower, level.lower, cell, margin);
                return winner.exists() ? 3 * (winner.y - 2 * cell.y + 1) + (winner.x - 2 * cell.x + 1) : kNoWinner;
            };
            if (!saving) taps[n] = slot < 0 ? search() : saved[slot], gains[n] = gain_of(upper, level, cell);
            else if (slot >= 0) saved[slot] = search();
        }
        if (saving) continue;
        __syncthreads();

        for (int n = threadIdx.x; n < 4 * tiles.rows * tiles.columns; n += blockDim.x) {
            const int y = n / (2 * tiles.columns), x = n % (2 * tiles.columns);
            Accumulator gain = -1;
            for (int r = y / 2; r <= (y + 1) / 2; r++)
                for (int s = x / 2; s <= (x + 1) / 2; s++)
                    if (taps[r * pitch + s] == 3 * (y - 2 * r + 1) + (x - 2 * s + 1))
                        gain = fmax(gain, gains[r * pitch + s]);
            if (gain < 0) continue;
            T& score = lower[level.lower.offset({i, j, 2 * top + y, 2 * left + x})];
            score = T(Accumulator(score) + gain);
        }
        __syncthreads();
    }
}
