// A radix sort of rows that many blocks share, which reads each pass once (Adinets and Merrill's Onesweep).
//
// count_digits counts the digits of every pass in one reading. Then move_by_digit runs once for each byte, from the
// lowest: a stable sort by that byte, in which a block owns a tile of a row. Between passes the arrays hold keys.
#include "shared.cuh"
#include "stretch.cuh"

// `totals` is (rows, bytes, digits), and holds zeros at first. There are COPIES of each counter, which keeps the lanes
// of a warp in different banks. Two bytes share a word, so a block may see at most 65,535 * COPIES items.
extern "C" __global__ void __launch_bounds__(1024)
count_digits(const Raw* __restrict__ in, unsigned* __restrict__ totals, Stretches stretches) {
    constexpr int kWords = (sizeof(Raw) + 1) / 2 * kDigits;
    unsigned* const counters = reinterpret_cast<unsigned*>(shared_memory);
    for (unsigned i = threadIdx.x; i < kWords * COPIES / 4; i += blockDim.x) shared_memory[i] = uint4{};
    __syncthreads();
    const Stretch stretch(stretches);
    stretch.walk(in, stretches.width, [&](Raw value, unsigned, bool is_real) {
        const Key key = key_of(value);
#pragma unroll
        for (int byte = 0; byte < sizeof(Raw); byte++) {
            const unsigned word = byte / 2 * kDigits + digit_of(key, byte);
            if (is_real) atomicAdd(counters + word * COPIES + lane() % COPIES, 1u << byte % 2 * 16);
        }
    });
    __syncthreads();
    for (unsigned i = threadIdx.x; i < sizeof(Raw) * kDigits; i += blockDim.x) {
        const unsigned byte = i / kDigits, word = byte / 2 * kDigits + i % kDigits;
        unsigned count = 0;
#pragma unroll
        for (int copy = 0; copy < COPIES; copy++)
            count += counters[word * COPIES + (copy + lane()) % COPIES] >> byte % 2 * 16 & 0xffff;
        if (count) atomicAdd(totals + size_t(stretch.row) * sizeof(Raw) * kDigits + i, count);
    }
}

// Each of a block's first kDigits threads gets the sum of the counts of the digits below its own number.
__device__ __forceinline__ unsigned start_of_own_digit(const unsigned* counts) {
    unsigned in_lower_warps = 0;
    for (unsigned digit = lane(); digit < threadIdx.x; digit += 32) in_lower_warps += counts[digit];
    return sum_of_all_lanes(in_lower_warps) + sum_of_lower_lanes(counts[threadIdx.x]);
}

// A tile reports on each digit in one word, which is 0 at first. It is soon 1 + the tile's count of that digit, and
// later kIsEnd + the place in the row that follows the tile's last item with it.
constexpr unsigned kIsEnd = 1u << 31;

// Returns the place of a tile's first item with a digit, from the reports of the `earlier` tiles before `report`.
// This is decoupled look-back: it adds up counts until it meets an end, so no tile waits for a chain of others.
__device__ __forceinline__ unsigned look_back(const volatile unsigned* report, unsigned earlier) {
    for (unsigned sum = 0;; report -= LOOK_BACK * kDigits, earlier -= LOOK_BACK) {
        unsigned seen[LOOK_BACK];
#pragma unroll
        for (int i = 0; i < LOOK_BACK; i++) seen[i] = i < earlier ? report[-(i + 1) * kDigits] : 0;
#pragma unroll
        for (int i = 0; i < LOOK_BACK; i++) {
            while (!seen[i]) seen[i] = report[-(i + 1) * kDigits];
            if (seen[i] & kIsEnd) return sum + seen[i] - kIsEnd;
            sum += seen[i] - 1;
        }
    }
}

struct Pass {
    unsigned width, byte;
    Divisor tiles;  // in a row
    const unsigned* totals;
    unsigned* reports;  // (rows, tiles, digits)
    unsigned* tickets;  // the tiles that have been taken
};

// What only the last pass needs. Where a key stands for several values, it fetches the value from the layer's input.
struct Finish {
    INDEX* indices;
    const Raw* x;
    unsigned x_width;
};

constexpr unsigned kTile = ITEMS * THREADS;

// All its sizes are constants here, which saves registers. So the compiler checks the plan's count of its bytes.
struct Shared {
    unsigned shifts[kDigits];  // from a place in the tile to one in the row
    unsigned tables[(1 + THREADS / 32) * kDigits];
    int sorted_indices[kTile];
    Raw sorted_keys[kTile];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the plan's layout of shared memory must be this one");

// The tile is sorted in shared memory first, so that the items of each digit leave together. A null `in_indices` stands
// for 0, 1, 2, ...
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
move_by_digit(const Raw* __restrict__ in, const int* __restrict__ in_indices, Raw* __restrict__ out,
              int* __restrict__ out_indices, const Pass pass, const Finish finish) {
    Shared& shared = *shared_array<Shared>(0);
    unsigned *const shifts = shared.shifts, *const tables = shared.tables;
    int* const sorted_indices = shared.sorted_indices;
    Raw* const sorted_keys = shared.sorted_keys;

    // Tiles are taken in order, whichever blocks start first, so those that this one waits for are already running.
    if (threadIdx.x == 0) shifts[0] = atomicAdd(pass.tickets, 1u);
    __syncthreads();
    const unsigned ticket = shifts[0];
    const auto [row, tile] = divmod(ticket, pass.tiles);
    const size_t row_start = size_t(row) * pass.width;
    const unsigned count = min(pass.width - tile * kTile, kTile), first = tile * kTile + first_position(ITEMS);
    const int left = count - first_position(ITEMS);

    Key keys[ITEMS];
    int indices[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) keys[i] = 32 * i < left ? (in + row_start + first)[32 * i] : kLastKey;
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
        indices[i] = in_indices && 32 * i < left ? (in_indices + row_start + first)[32 * i] : first + 32 * i;
    if (pass.byte == 0) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) keys[i] = 32 * i < left ? key_of(keys[i]) : kLastKey;
    }

    const bool is_first = tile == 0;
    volatile unsigned* const report = pass.reports + size_t(ticket) * kDigits + threadIdx.x % kDigits;
    unsigned start = 0;  // in the row, of the items that have this thread's digit
    if (is_first && threadIdx.x < kDigits)
        start = start_of_own_digit(pass.totals + (size_t(row) * sizeof(Raw) + pass.byte) * kDigits);
    rank_by_digit<ITEMS>(
        tables, pass.byte, [&](int i, unsigned byte) { return digit_of(keys[i], byte); },
        [&](int i, unsigned place) { sorted_keys[place] = keys[i], sorted_indices[place] = indices[i]; },
        [&](unsigned items) { *report = is_first ? kIsEnd + start + items : 1 + items; });
    if (threadIdx.x < kDigits) {
        if (!is_first) {
            start = look_back(report, tile);
            *report = kIsEnd + start + tables[threadIdx.x];
        }
        shifts[threadIdx.x] = start - start_of_own_digit(tables);
    }
    __syncthreads();

    // Padding has the last digit, so it is at the tile's end.
    const auto for_each_item = [&](auto write) {
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            const unsigned from = i * THREADS + threadIdx.x;
            const Key key = sorted_keys[from];
            const size_t to = row_start + (from + shifts[digit_of(key, pass.byte)]);
            if (from < count) write(to, key, sorted_indices[from]);
        }
    };
    if (pass.byte + 1 < sizeof(Raw)) {
        for_each_item([&](size_t to, Key key, int index) { out[to] = key, out_indices[to] = index; });
    } else {
        const Raw* const x = finish.x + size_t(row) * finish.x_width;
        for_each_item([&](size_t to, Key key, int index) {
            out[to] = has_one_value(key) ? value_of(key) : __ldg(x + index), finish.indices[to] = index;
        });
    }
}
