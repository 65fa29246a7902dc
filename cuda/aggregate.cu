// Aggregate, for maps whose rows fit in a block. With BACKWARD it is the gradient without pooling, which is the same
// sum with the volumes swapped.
//
// Every source map feeds four result maps, so a block walks along PATCH_ROWS + 1 rows of source patches, a + b apart,
// and writes the PATCH_ROWS rows of results between them. From one patch to the next, the cells that are added together
// lie two positions further on. A thread moves with them, which keeps each sum in its own registers: it owns CELLS
// cells of one column, and wraps around at the end of the row. Each stop on the walk is one band of one map, which
// passes through shared memory, so rows need no alignment.
#include "include/averaging.cuh"
#include "include/staging.cuh"

constexpr int kRows = POOL ? 2 * CELLS + 1 : CELLS;  // that a thread reads
constexpr int kStride = POOL ? 2 : 1;

struct Walk {
    int groups;       // of CELLS rows, in a band
    int steps;        // result patches along a row, at most
    int stage_bytes;  // for one band
    Divisor period;   // threads across a row: the columns that have values, and one that has none
    Divisor bands, tiles_down, phases_down, tiles_across;  // a phase is a patch's remainder by a + b
};

// Offsets are those of the band's first row, which may be above the map. Of the source, [from, to) exists.
struct alignas(16) Stop {
    long long source;
    int from, to;
    long long result;
    Sum weight;       // of the lower patch
    Sum factors[16];  // of the upper patch, by mask
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS, RESIDENT_BLOCKS)
aggregate_walk(const T* __restrict__ in, const float* __restrict__ weights, T* __restrict__ out, Sum alpha, Sum beta,
               Sum norm, const __grid_constant__ Level level, const Walk walk) {
    extern __shared__ uint4 shared_memory[];
    char* const stages = reinterpret_cast<char*>(shared_memory);
    Stop* const stops = reinterpret_cast<Stop*>(stages + STAGES * walk.stage_bytes);
    const Volume source = BACKWARD ? level.upper : level.lower, result = BACKWARD ? level.lower : level.upper;
    const int spacing = level.a + level.b, ahead = BACKWARD ? level.b : level.a;

    unsigned block = blockIdx.x;
    const int band_top = int(peel(block, walk.bands)) * walk.groups * CELLS + 1 - 2 * PATCH_ROWS;
    int first_i = peel(block, walk.tiles_down) * PATCH_ROWS * spacing;
    first_i += peel(block, walk.phases_down);
    int first_j = peel(block, walk.tiles_across) * walk.steps * spacing;
    first_j += block;
    if (first_i >= result.patch_rows || first_j >= result.patch_columns) return;
    const int rows = min((result.patch_rows - first_i - 1) / spacing + 1, PATCH_ROWS);
    const int steps = min((result.patch_columns - first_j - 1) / spacing + 1, walk.steps);
    const int count = (rows + 1) * (steps + 1);

    // The result at a stop has the source at that stop ahead of it on both axes.
    for (int item = threadIdx.x; item < 16 * count; item += blockDim.x) {
        const int r = item / 16 % (rows + 1), n = item / 16 / (rows + 1), top = band_top + 2 * r;
        const Cell target{first_i + (r - 1) * spacing, first_j + (n - 1) * spacing, top - 1, 0};
        const Cell origin{target.i + ahead, target.j + ahead, kStride * top - POOL, 0};
        const Averaging averaging{level, weights, norm};
        Stop& stop = stops[item / 16];
        stop.factors[item % 16] = averaging.factor(BACKWARD ? origin : target, item % 16);
        if (item % 16) continue;
        const int height = source.has_patch(origin) ? kStride * walk.groups * CELLS + POOL : 0;
        stop.source = source.offset(origin), stop.result = result.offset(target);
        stop.from = max(-origin.y, 0) * source.columns, stop.to = min(source.rows - origin.y, height) * source.columns;
        stop.weight = averaging.weight(BACKWARD ? target : origin);
    }
    __syncthreads();

    const auto request = [&](int number, int stage) {
        if (number < count) {
            const Stop& stop = stops[number];
            Staging<T>(stages + stage * walk.stage_bytes, in + stop.source, stop.from, stop.to).request();
        }
        end_batch();
    };
    for (int stage = 0; stage < STAGES - 1; stage++) request(stage, stage);

    unsigned group = threadIdx.x;
    int x = peel(group, walk.period), number = 0, stage = 0;
    const bool busy = group < walk.groups;
    const int first_cell = busy ? group * CELLS : 0, period = walk.period.value;

    // Weighted values, and whether each exists, in bits 0, 4, 8 and so on. These are from the step before.
    Sum left[PATCH_ROWS + 1][CELLS] = {};
    unsigned left_present[PATCH_ROWS + 1] = {};
    for (int n = 0; n <= steps; n++, x += x + 2 < period ? 2 : 2 - period) {
        const int last = source.columns - 1;
        const int centre = kStride * first_cell * source.columns + min(kStride * x, last);
        const int before = 2 * first_cell * source.columns + min(max(2 * x - 1, 0), last);
        const int after = 2 * first_cell * source.columns + min(2 * x + 1, last);
        const unsigned source_rows = x < valued(source.columns) ? source.rows : 0;
        const unsigned result_rows = busy && within(x - 1, result.columns) ? result.rows : 0;
        Sum above[CELLS];
        unsigned above_present;
#pragma unroll
        for (int r = 0; r <= PATCH_ROWS; r++) {
            if (r > rows) break;
            await_batches<STAGES - 2>();
            __syncthreads();
            request(number + STAGES - 1, stage ? stage - 1 : STAGES - 1);
            const Stop& stop = stops[number];
            const T* const band = reinterpret_cast<T*>(stages + stage * walk.stage_bytes) + misalignment(in + stop.source);
            number++, stage = stage + 1 < STAGES ? stage + 1 : 0;

            const int top = band_top + 2 * r + first_cell;
            const unsigned limit = stop.from < stop.to ? source_rows : 0;
            const auto exists = [&](int row) { return unsigned(kStride * top - POOL + row) < limit; };
            T values[kRows];
#pragma unroll
            for (int row = 0; row < kRows; row++) {
                const T* const line = band + row * source.columns;
                values[row] = line[centre];
                if (POOL) values[row] = greater(greater(line[before], line[after]), values[row]);
                if (POOL && !exists(row)) values[row] = T(kLowest);
            }

            Sum pairs[CELLS];
            unsigned present = 0;
            const Sum weight = stop.weight;
#pragma unroll
            for (int k = 0; k < CELLS; k++) {
                const T* const window = values + kStride * k;
                const Sum value = POOL ? greater(greater(window[0], window[POOL]), window[2 * POOL]) : window[0];
                const bool has_value = POOL ? value != kLowest : exists(k);
                Sum term = weight * value;
                if (BACKWARD) term = scaled(value, stop.factors[row_mask(level, top + k) & column_mask(level, x)]);
                if (!has_value) term = 0;
                present |= unsigned(has_value) << 4 * k;
                pairs[k] = term + left[r][k], left[r][k] = term;
            }
            const unsigned pairs_present = present | left_present[r] << 1;
            left_present[r] = present;

            if (r > 0 && n > 0) {
                const unsigned masks = pairs_present | above_present << 2;
                T* const column = out + stop.result + (first_cell * result.columns + x - 1);
#pragma unroll
                for (int k = 0; k < CELLS; k++) {
                    Sum sum = pairs[k] + above[k];
                    sum = BACKWARD ? weight * sum : scaled(sum, stop.factors[masks >> 4 * k & 15]);
                    T* const cell = advance(column, k, result.columns);
                    if (unsigned(top - 1 + k) < result_rows) Blend<T>{alpha, beta}.write<1>(cell, &sum);
                }
            }
#pragma unroll
            for (int k = 0; k < CELLS; k++) above[k] = pairs[k];
            above_present = pairs_present;
        }
    }
}
