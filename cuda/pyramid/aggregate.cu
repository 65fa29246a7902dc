// Aggregate, for maps whose rows fit in a block. With BACKWARD it is the gradient without pooling, which is the same
// sum with the volumes swapped.
//
// Every source map feeds four result maps, so a block walks along PATCH_ROWS + 1 rows of source patches, a + b apart,
// and writes the PATCH_ROWS rows of results between them. From one patch to the next, the cells that are added together
// lie two positions further on. A thread moves with them, which keeps each sum in its own registers: it owns CELLS
// cells of one column, and wraps around at the end of the row. Each stop on the walk is one band of one map, which
// passes through shared memory, so rows need no alignment.
#define WIDE_INDEX 0  // The plan takes the general kernels for counts that 32 bits cannot hold.
#include "averaging.cuh"
#include "shared.cuh"
#include "staging.cuh"

constexpr int kRows = POOL ? 2 * CELLS + 1 : CELLS;  // that a thread reads
constexpr int kStride = POOL ? 2 : 1;
constexpr int kStops = PATCH_ROWS + 1;  // in each step
static_assert(kStops % STAGES == 0, "each row of patches keeps to one stage");

struct Walk {
    int groups;       // of CELLS rows, in a band
    int steps;        // result patches along a row, at most
    int stage_bytes;  // for one band
    Divisor period;   // threads across a row: the columns that have values, at least two
    Divisor bands, tiles_down, phases_down, tiles_across;  // a phase is a patch's remainder by a + b
};

// What a block needs at one source patch, worked out once before the walk begins.
struct Stop {
    Request<T> request;
    T* result;                     // the band's first row, which may be above the map
    int shift;                     // the bytes before the source's first row in shared memory
    int top;                       // the band's first row of source cells. Working it out takes more registers.
    int source_rows, result_rows;  // 0 if there is no such patch
    Accumulator weight;            // of the lower patch
    Accumulator factors[16];       // of the upper patch, by mask
};
static_assert(sizeof(Stop) <= STOP_ROOM * sizeof(Accumulator), "a stop must fit in the room that the plan gives it");

// A thread's values, and which of them exist, in bits 0, 4, 8 and so on.
struct Terms {
    Accumulator at[CELLS];
    unsigned present;
};
constexpr unsigned kAllPresent = 0x11111111u >> 4 * (8 - CELLS);

// Adds the children ahead and behind along one axis, whose `bit` puts a child behind. Either may be left out.
__device__ __forceinline__ Terms join(const Terms& ahead, const Terms& behind, int bit, bool with_ahead = true,
                                      bool with_behind = true) {
    Terms sums = with_ahead ? ahead : Terms{};
    if (with_behind) {
#pragma unroll
        for (int k = 0; k < CELLS; k++) sums.at[k] += behind.at[k];
        sums.present |= behind.present << bit;
    }
    return sums;
}

// Where a thread reads, in bytes from the start of a band.
struct Column {
    int x, offsets[3], pitch;

    __device__ __forceinline__ Column(int x, int first_cell, int columns) : x(x), pitch(columns * sizeof(T)) {
#pragma unroll
        for (int s = 0; s < 3; s++)
            offsets[s] = kStride * first_cell * pitch + max(min(kStride * x + s - 1, columns - 1), 0) * sizeof(T);
    }
    __device__ __forceinline__ T read(const char* band, int row) const {
        const auto at = [&](int s) { return *reinterpret_cast<const T*>(band + offsets[s] + row * pitch); };
        return POOL ? greatest<Nan::wins>(at(0), at(1), at(2)) : at(1);
    }
};

// Returns a thread's weighted values at one stop. `top` is the row of its first cell. Most threads skip both branches.
__device__ __forceinline__ Terms weigh(const char* band, const Column& column, const Stop& stop, const Level& level,
                                       int top) {
    const int first_row = kStride * top - POOL;
    T rows[kRows];
#pragma unroll
    for (int row = 0; row < kRows; row++) rows[row] = column.read(band, row);
    bool usual = all_within(first_row - BACKWARD, kRows + 2 * BACKWARD, stop.source_rows);
    if (POOL && !usual) {
#pragma unroll
        for (int row = 0; row < kRows; row++)
            if (!within(first_row + row, stop.source_rows)) rows[row] = T(kLowest);
    }

    Accumulator values[CELLS];
    const Accumulator weight = BACKWARD ? stop.factors[column_mask(level, column.x)] : stop.weight;
    Terms terms{{}, kAllPresent};
#pragma unroll
    for (int k = 0; k < CELLS; k++) {
        const T* const window = rows + kStride * k;
        values[k] = POOL ? greatest<Nan::wins>(window[0], window[POOL], window[2 * POOL]) : window[0];
        terms.at[k] = weight * values[k];
        usual &= !POOL || values[k] != kLowest;
    }
    if (!usual || (BACKWARD && weight == 0)) {
#pragma unroll
        for (int k = 0; k < CELLS; k++) {
            const unsigned mask = row_mask(level, top + k) & column_mask(level, column.x);
            if (BACKWARD) terms.at[k] = scaled(values[k], stop.factors[mask]);
            if (POOL ? values[k] == kLowest : !within(top + k, stop.source_rows))
                terms.at[k] = 0, terms.present ^= 1 << 4 * k;
        }
    }
    return terms;
}

// Finishes and writes a thread's sums, whose children's masks are in `sums.present`. The first is in row `top`.
__device__ __forceinline__ void write_sums(Terms sums, const Stop& stop, T* cell, int pitch, int top,
                                           const Blend<T>& blend) {
    const unsigned mask = sums.present & 15;
    const Accumulator factor = BACKWARD ? stop.weight : stop.factors[mask];
    if (BACKWARD || (sums.present == mask * kAllPresent && factor != 0)) {
#pragma unroll
        for (int k = 0; k < CELLS; k++) sums.at[k] *= factor;
    } else {
#pragma unroll
        for (int k = 0; k < CELLS; k++) sums.at[k] = scaled(sums.at[k], stop.factors[sums.present >> 4 * k & 15]);
    }
    if constexpr (POWER != 0) {
#pragma unroll
        for (int k = 0; k < CELLS; k++) sums.at[k] = rectify(sums.at[k]);
    }
    if (all_within(top, CELLS, stop.result_rows)) {
#pragma unroll
        for (int k = 0; k < CELLS; k++, cell = advance(cell, 1, pitch)) blend.write(cell, sums.at[k]);
    } else if (stop.result_rows) {
#pragma unroll
        for (int k = 0; k < CELLS; k++, cell = advance(cell, 1, pitch))
            if (within(top + k, stop.result_rows)) blend.write(cell, sums.at[k]);
    }
}

struct Shared {
    unsigned stages, stops;
};

extern "C" __global__ void MAX_REGISTERS(REGISTERS)
aggregate_walk(const T* __restrict__ in, const float* __restrict__ weights, T* __restrict__ out, Blend<T> blend,
               Accumulator norm, const __grid_constant__ Level level, const Walk walk, const Shared shared) {
    char* const stages = shared_array<char>(shared.stages);
    Stop* const stops = shared_array<Stop>(shared.stops);
    const Volume source = BACKWARD ? level.upper : level.lower, result = BACKWARD ? level.lower : level.upper;
    const int spacing = level.a + level.b, ahead = BACKWARD ? level.b : level.a;

    unsigned block = blockIdx.x;
    const int band_top = int(divmod_in_place(block, walk.bands)) * walk.groups * CELLS + 1 - 2 * PATCH_ROWS;
    int first_i = divmod_in_place(block, walk.tiles_down) * PATCH_ROWS * spacing;
    first_i += divmod_in_place(block, walk.phases_down);
    int first_j = divmod_in_place(block, walk.tiles_across) * walk.steps * spacing;
    first_j += block;
    if (first_i >= result.patch_rows || first_j >= result.patch_columns) return;
    const int steps = min((result.patch_columns - first_j - 1) / spacing + 1, walk.steps), count = kStops * (steps + 1);

    // Four threads prepare each stop, and share out its 16 factors. A stop reads the source patch `origin`. That is the
    // last of the four sources of the result patch `target`, so the stop also writes that.
    for (int item = threadIdx.x; item < 4 * count; item += blockDim.x) {
        const int r = item / 4 % kStops, n = item / 4 / kStops, top = band_top + 2 * r;
        const Cell target{first_i + (r - 1) * spacing, first_j + (n - 1) * spacing, top - 1, 0};
        const Cell origin{target.i + ahead, target.j + ahead, kStride * top - POOL, 0};
        const Averaging averaging{level, weights, norm};
        const auto children = averaging.weights_of_children(BACKWARD ? origin : target);
        Stop& stop = stops[item / 4];
#pragma unroll 1
        for (int mask = item % 4; mask < 16; mask += 4) stop.factors[mask] = averaging.factor(children, mask);
        if (item % 4) continue;
        stop.source_rows = source.has_patch(origin) ? source.rows : 0;
        const int from = max(-origin.y, 0), height = kStride * walk.groups * CELLS + POOL;
        const int to = min(stop.source_rows - origin.y, height);
        const T* const first = in + source.offset(origin);
        const Staging<T> staging(stages, first, from * source.columns, to * source.columns);
        stop.request = staging.request(in + source.size());
        stop.request.offset += r % STAGES * walk.stage_bytes;
        stop.shift = r % STAGES * walk.stage_bytes + misalignment(first) * sizeof(T);
        stop.result = out + result.offset(target), stop.result_rows = result.has_patch(target) ? result.rows : 0;
        stop.top = top, stop.weight = averaging.weight(BACKWARD ? target : origin);
    }
    for (int n = count + threadIdx.x; n < count + STAGES - 1; n += blockDim.x) stops[n].request = {};
    __syncthreads();
#pragma unroll 1
    for (int n = 0; n < STAGES - 1; n++) Request<T>(stops[n].request).send(stages), commit_copies();

    unsigned group = threadIdx.x;
    int x = divmod_in_place(group, walk.period);
    const bool busy = group < walk.groups;
    const int first_cell = busy ? group * CELLS : 0, period = walk.period.value;
    Terms left[PATCH_ROWS + 1] = {};
    for (int n = 0; n <= steps; n++, x += x + 2 < period ? 2 : 2 - period) {
        const Column column(x, first_cell, source.columns);
        // Across the end of the row, the last result has no child ahead, and the first has none behind.
        const int result_x = x ? x - 1 : period - 1, first_result = first_cell * result.columns + result_x;
        const bool writes = busy && n > 0 && result_x < result.columns;
        Terms above = {};
#pragma unroll
        for (int r = 0; r < kStops; r++) {
            const Stop& stop = stops[n * kStops + r];
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            Request<T>((&stop)[STAGES - 1].request).send(stages), commit_copies();
            const int top = stop.top + first_cell;
            const Terms terms = weigh(stages + stop.shift, column, stop, level, top);
            const Terms pair = join(terms, left[r], 1, x != 0, x != 1);
            if (r > 0 && writes) {
                T* const first = advance(stop.result, 1, first_result);
                write_sums(join(pair, above, 2), stop, first, result.columns, top - 1, blend);
            }
            left[r] = terms, above = pair;
        }
    }
}
