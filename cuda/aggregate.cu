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

struct Stop {
    Request<T> request;
    long long result;  // the offset of the band's first row, which may be above the map
    int shift;         // the bytes before the source's first row in its stage
    int source_rows;   // 0 if there is no such patch
    Sum weight;        // of the lower patch
    Sum factors[16];   // of the upper patch, by mask
};

// A thread's values, and which of them exist, in bits 0, 4, 8 and so on.
struct Terms {
    Sum at[CELLS];
    unsigned present;
};
constexpr unsigned kAllPresent = 0x11111111u >> 4 * (8 - CELLS);

// `bit` is the one that puts a child behind along this axis.
__device__ __forceinline__ Terms join(Terms ahead, const Terms& behind, int bit) {
#pragma unroll
    for (int k = 0; k < CELLS; k++) ahead.at[k] += behind.at[k];
    ahead.present |= behind.present << bit;
    return ahead;
}

// Where a thread reads, in bytes from the first row of a band. If its column has no values, all its rows are one.
struct Column {
    int x, offsets[3], pitch;
    bool exists;

    __device__ __forceinline__ Column(int x, int first_cell, int columns) : x(x), exists(x < valued(columns)) {
        pitch = exists ? columns * sizeof(T) : 0;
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

    Sum values[CELLS];
    const Sum weight = BACKWARD ? stop.factors[column_mask(level, column.x)] : stop.weight;
    Terms terms{{}, column.exists ? kAllPresent : 0};
#pragma unroll
    for (int k = 0; k < CELLS; k++) {
        const T* const window = rows + kStride * k;
        values[k] = POOL ? greatest<Nan::wins>(window[0], window[POOL], window[2 * POOL]) : window[0];
        if (column.exists) terms.at[k] = weight * values[k];
        usual &= !POOL || values[k] != kLowest;
    }
    if (column.exists && (!usual || (BACKWARD && weight == 0))) {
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

// Finishes and writes a thread's sums, whose children's masks are in `sums.present`. Those of `rows` from `top` exist.
__device__ __forceinline__ void write_sums(Terms sums, const Stop& stop, T* first, int pitch, int top, int rows,
                                           const Blend<T>& blend) {
    const unsigned mask = sums.present & 15;
    const Sum factor = BACKWARD ? stop.weight : stop.factors[mask];
    if (all_within(top, CELLS, rows) && (BACKWARD || (sums.present == mask * kAllPresent && factor != 0))) {
#pragma unroll
        for (int k = 0; k < CELLS; k++) sums.at[k] *= factor, blend.write<1>(advance(first, k, pitch), sums.at + k);
        return;
    }
#pragma unroll
    for (int k = 0; k < CELLS; k++) {
        const Sum sum = BACKWARD ? sums.at[k] * factor : scaled(sums.at[k], stop.factors[sums.present >> 4 * k & 15]);
        if (within(top + k, rows)) blend.write<1>(advance(first, k, pitch), &sum);
    }
}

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
        stop.source_rows = source.has_patch(origin) ? source.rows : 0;
        const int from = max(-origin.y, 0), height = kStride * walk.groups * CELLS + POOL;
        const int to = min(stop.source_rows - origin.y, height);
        const T* const first = in + source.offset(origin);
        stop.request = Staging<T>(stages, first, from * source.columns, to * source.columns).request(in + source.size());
        stop.shift = misalignment(first) * sizeof(T), stop.result = result.offset(target);
        stop.weight = averaging.weight(BACKWARD ? target : origin);
    }
    __syncthreads();

    const auto request = [&](int number, int stage) {
        if (number < count) Request<T>(stops[number].request).send(stages + stage * walk.stage_bytes);
        end_batch();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) request(stage, stage);

    unsigned group = threadIdx.x;
    int x = peel(group, walk.period), number = 0, stage = 0;
    const bool busy = group < walk.groups;
    const int first_cell = busy ? group * CELLS : 0, period = walk.period.value;
    Terms left[PATCH_ROWS + 1] = {};
    for (int n = 0; n <= steps; n++, x += x + 2 < period ? 2 : 2 - period) {
        const Column column(x, first_cell, source.columns);
        const int pitch = busy && n > 0 && within(x - 1, result.columns) ? result.columns : 0;
        T* const first_result = out + (first_cell * pitch + x - 1);
        Terms above = {};
#pragma unroll
        for (int r = 0; r <= PATCH_ROWS; r++) {
            if (r > rows) continue;
            await_batches<STAGES - 2>();
            __syncthreads();
            request(number + STAGES - 1, stage ? stage - 1 : STAGES - 1);
            const Stop& stop = stops[number++];
            const int top = band_top + 2 * r + first_cell;
            const Terms terms = weigh(stages + stage * walk.stage_bytes + stop.shift, column, stop, level, top);
            stage = stage + 1 < STAGES ? stage + 1 : 0;

            const Terms pair = join(terms, left[r], 1);
            if (r > 0 && pitch)
                write_sums(join(pair, above, 2), stop, first_result + stop.result, pitch, top - 1, result.rows,
                           {alpha, beta});
            left[r] = terms, above = pair;
        }
    }
}
