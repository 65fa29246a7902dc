// The lookup's gradient for b, with no atomics.
//
// The windows have been sorted by the cell that they begin in. So a tile of 4 x 4 pixels of a level finds the windows
// that touch it as one range for each row of cells, and gathers from their pixels of a. The work does not depend on how
// smooth the motion is, and the sums always have the same order.
#include "divide.cuh"
#include "levels.cuh"
#include "shared.cuh"

using Sums = FeatureSums<LOADS, true>;

constexpr int kPitch = Sums::kSlice + 1;

// A tile of a coarser level has four times as many windows, so 2^`sharer_bits` warps take turns at them. A block has a
// row of as many tiles as that leaves.
struct LevelTiles {
    unsigned first_block;  // Coarse levels come first, as their blocks take longest.
    int sharer_bits;
    Divisor across, down;
};

// `sums` has the pixels of all the levels, as an image of one row in the maps' layout.
__device__ __forceinline__ size_t place_in_sums(const Maps& maps, size_t image, int channel, const Level& level, int y,
                                                int x) {
    const size_t pixels = maps.plane / kVectorsInChunk - maps.pixels();
    const size_t pixel = level.first - maps.pixels() + y * level.columns + x;
    return PLANAR ? (image * maps.channels + channel) * pixels + pixel
                  : (image * pixels + pixel) * maps.channels + channel;
}

// `sorted_keys`, `order` and `starts` are those of groups.cu, and `first_cells` is as in lookup_sources.cu.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
target_gradient(const Accumulator* __restrict__ dwindows, const uint4* __restrict__ packed,
                const unsigned* __restrict__ sorted_keys, const int* __restrict__ order, const int* __restrict__ starts,
                Accumulator* __restrict__ sums, Accumulator scale, const Maps maps, const Divisor slices,
                const __grid_constant__ Values<unsigned, LEVELS + 1> first_cells,
                const __grid_constant__ Values<LevelTiles, LEVELS> tilings, const __grid_constant__ Pyramid pyramid) {
    int number = 0;
    while (blockIdx.x < tilings.at[number].first_block) number++;
    const Level& level = pyramid.levels[number];
    const LevelTiles& tiling = tilings.at[number];
    const int sharers = 1 << tiling.sharer_bits, block_columns = 4 * WARPS >> tiling.sharer_bits;
    const int warp = threadIdx.x / 32;
    unsigned image = blockIdx.x - tiling.first_block;
    const int slice = divmod_in_place(image, slices);
    const int block_left = divmod_in_place(image, tiling.across) * block_columns;
    const int top = divmod_in_place(image, tiling.down) * 4, left = block_left + 4 * (warp >> tiling.sharer_bits);

    Sums features(packed + maps.start(image), maps, slice);
    const unsigned first_cell = image * first_cells.at[LEVELS] + first_cells.at[number];
    const unsigned first_item = (image * LEVELS + number) * maps.pixels();
    const int cells_across = min(4, level.columns - left) + kTaps, last_row = min(top + 3, level.rows - 1);
    features.add_all([&](auto how) {
        int turn = warp & (sharers - 1);  // how many steps of others come before this warp's next
#pragma unroll 1
        for (int rows_from = top - kTaps; left < level.columns && rows_from <= last_row; rows_from += 32) {
            // Each lane looks up the range of one row, so that the warp waits for those only once.
            const int own_row = min(rows_from + int(threadIdx.x % 32), last_row);
            const unsigned own_cell = first_cell + cell_at(level, own_row, left - kTaps);
            const int own_begin = starts[own_cell], own_end = starts[own_cell + cells_across];
#pragma unroll 1
            for (int row = rows_from; row <= min(rows_from + 31, last_row); row++) {
                const unsigned begin = __shfl_sync(~0u, own_begin, row - rows_from);
                const unsigned end = __shfl_sync(~0u, own_end, row - rows_from);
                const unsigned key_at_left = first_cell + cell_at(level, row, left);
#pragma unroll 1
                for (unsigned first = begin + 8 * turn; first < end; first += 8 * sharers) {
                    int vectors[2];
                    Values<Accumulator, 2> weights[2];
                    bool is_wanted[2][2];
#pragma unroll
                    for (int j = 0; j < 2; j++) {
                        const unsigned entry = first + 4 * j + lane_member(), item = order[min(entry, end - 1)];
                        const unsigned column = key_at_left - sorted_keys[min(entry, end - 1)] + lane_group() % 4;
                        vectors[j] = (item - first_item) * kVectorsInChunk;
#pragma unroll
                        for (int r = 0; r < 2; r++) {
                            const unsigned down = top - row + lane_group() / 4 + 2 * r;
                            is_wanted[r][j] = entry < end && column < kSide && down < kSide;
                            const size_t place = size_t(item) * kWindow + down * kSide + column;
                            weights[r].at[j] = is_wanted[r][j] ? dwindows[place] : 0;
                        }
                    }
                    features.add(how, vectors, weights, is_wanted);
                }
                turn = (turn - (end - begin + 7) / 8) & (sharers - 1);
            }
        }
    });

    Accumulator* const partial = shared_array<Accumulator>(0);
    features.store(partial, {(16 * warp + lane_group()) * kPitch, (16 * warp + lane_group() + 8) * kPitch}, scale);
    __syncthreads();
    const int first_channel = slice * Sums::kSlice, channels = min(Sums::kSlice, maps.channels - first_channel);
    const auto write = [&](int slot, int first, int step) {
        const int y = slot >> (31 - __clz(block_columns)), x = slot & (block_columns - 1);
        if (top + y >= level.rows || block_left + x >= level.columns) return;
        const Accumulator* const from = partial + (16 * (x / 4 * sharers) + 4 * y + x % 4) * kPitch;
        Accumulator* const to = sums + place_in_sums(maps, image, first_channel, level, top + y, block_left + x);
        const size_t stride = PLANAR ? maps.plane / kVectorsInChunk - maps.pixels() : 1;
#pragma unroll 4
        for (int c = first; c < channels; c += step) {
            Accumulator total = from[c];
#pragma unroll 1
            for (int sharer = 1; sharer < sharers; sharer++) total += from[16 * kPitch * sharer + c];
            to[c * stride] = total;
        }
    };
    const int slots = 4 * block_columns;
    if (PLANAR) write(threadIdx.x & (slots - 1), threadIdx.x >> (31 - __clz(slots)), 2 * sharers);
    else for (int slot = warp; slot < slots; slot += WARPS) write(slot, threadIdx.x % 32, 32);
}

// The transpose of the pooling. A thread owns FOLDED channels of a pixel, which are `parts` apart.
extern "C" __global__ void __launch_bounds__(256)
fold_levels(const Accumulator* __restrict__ sums, T* __restrict__ db, size_t count, const Maps maps, const Divisor rows,
            const Divisor columns, const Divisor parts, const __grid_constant__ Pyramid pyramid) {
    size_t rest = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (rest >= count) return;
    int part = PLANAR ? 0 : divmod_in_place(rest, parts);
    const int x = divmod_in_place(rest, columns), y = divmod_in_place(rest, rows), apart = parts.value;
    if (PLANAR) part = divmod_in_place(rest, parts);
    Accumulator totals[FOLDED] = {};
#pragma unroll
    for (int number = LEVELS - 1; number >= 0; number--) {
        const Level& level = pyramid.levels[number];
        const bool is_pooled = y >> number < level.rows && x >> number < level.columns;
#pragma unroll
        for (int i = 0; i < FOLDED; i++) {
            const size_t place = place_in_sums(maps, rest, part + i * apart, level, y >> number, x >> number);
            totals[i] = totals[i] / 4 + (is_pooled && part + i * apart < maps.channels ? sums[place] : 0);
        }
    }
    const size_t pixel = y * maps.columns + x, start = rest * maps.channels * maps.pixels();
#pragma unroll
    for (int i = 0; i < FOLDED; i++)
        if (const size_t channel = part + i * apart; channel < maps.channels)
            db[start + (PLANAR ? channel * maps.pixels() + pixel : pixel * maps.channels + channel)] = T(totals[i]);
}
