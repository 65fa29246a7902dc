// A stable sort of rows that fit in one warp or one block, keeping the first k of each.
//
// Only keys and positions move. At the end each position fetches its value, and its index: the position itself or, if
// the row holds candidates from select.cu, the index that came with it.
//
// Unlike CUB's, a pass in a block moves one word, the position under part of its key, and not a key and an index. So a
// block holds a wider row: 53,248 float32 on an H100.
#include "shared.cuh"
#include "sorting.cuh"

// With STRIDED, the arrays are (outer, width, inner), so the items of a row are `inner` apart, and `in_indices` is null.
struct RowLayout {
    Divisor inner;

    __device__ __forceinline__ unsigned step() const { return STRIDED ? inner.value : 1; }

    // Returns the elements from the start of row `first` to that of the row `later` rows after it.
    __device__ __forceinline__ unsigned distance(size_t first, unsigned later, unsigned width) const {
        return STRIDED ? start(first + later, width) - start(first, width) : later * width;
    }
    __device__ __forceinline__ size_t start(size_t row, unsigned width) const {
        if (!STRIDED) return row * width;
        const auto [outer, column] = divmod(unsigned(row), inner);
        return size_t(outer) * width * step() + column;
    }
};

#ifdef LANES

constexpr int kPadded = LANES * ITEMS, kRowsInWarp = 32 / LANES;

// An entry is a key above its position, which makes all entries of a row differ and so makes any sort stable.
template <int Bytes> struct EntryFor { using type = unsigned; };
template <> struct EntryFor<4> { using type = unsigned long long; };
template <> struct EntryFor<8> { using type = unsigned __int128; };

// Chooses word by word. Given whole entries, nvcc makes a minimum and a maximum, and compares them once for each.
template <class Entry>
__device__ __forceinline__ Entry pick(bool first, Entry a, Entry b) {
    using Words = Values<unsigned, sizeof(Entry) / 4>;
    auto words = reinterpret<Words>(b);
#pragma unroll
    for (int i = 0; i < sizeof(Entry) / 4; i++) words.at[i] = first ? reinterpret<Words>(a).at[i] : words.at[i];
    return reinterpret<Entry>(words);
}

// One step of a bitonic network: puts in order each pair of entries whose places differ by the bits of `flip`, of which
// `top` is the highest. Entry i of a lane has place lane * ITEMS + i.
template <class Entry>
__device__ __forceinline__ void order_pairs(Entry (&entries)[ITEMS], int flip, int top) {
    constexpr bool kWord = sizeof(Entry) == 4;
    Entry others[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
        others[i] = top < ITEMS ? entries[i ^ flip % ITEMS] : from_lane(entries[i ^ flip % ITEMS], flip / ITEMS);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const Entry own = entries[i], other = others[i];
        if (top >= ITEMS) {
            const bool upper = lane() & top / ITEMS;
            if constexpr (kWord) entries[i] = upper ? max(own, other) : min(own, other);
            else if ((other < own) != upper) entries[i] = other;
        } else if (!(i & top)) {
            if constexpr (kWord) entries[i] = min(own, other), entries[i ^ flip % ITEMS] = max(own, other);
            else entries[i] = pick(other < own, other, own), entries[i ^ flip % ITEMS] = pick(other < own, own, other);
        }
    }
}

template <class Entry>
__device__ __forceinline__ void sort(Entry (&entries)[ITEMS]) {
#pragma unroll
    for (int size = 1; size < kPadded; size *= 2) {
        order_pairs(entries, 2 * size - 1, size);
#pragma unroll
        for (int step = kPadded / 4; step > 0; step /= 2)
            if (step < size) order_pairs(entries, step, step);
    }
}

// The row of this lane. Places past its end are padding.
struct LaneRow {
    const Raw* in;
    unsigned width, step;

    static __device__ __forceinline__ unsigned position(int i) { return i * LANES + lane() % LANES; }
    __device__ __forceinline__ Key key(unsigned position) const {
        const Key key = key_of(position < width ? in[position * step] : 0);
        return position < width ? key : kLastKey;
    }
};
using Order = Values<unsigned char, ITEMS>;

__device__ __forceinline__ Order sort_whole_keys(const LaneRow& row) {
    using Entry = EntryFor<sizeof(Raw)>::type;
    Entry entries[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) entries[i] = Entry(row.key(row.position(i))) << kKeyBits | row.position(i);
    sort(entries);
    Order order;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) order.at[i] = static_cast<unsigned char>(entries[i]);
    return order;
}

#if SHORT_KEYS
// Entries of one word take a third of the time. Each keeps the top 24 bits of its key's distance from the row's least.
// Returns whether that was enough to put all the warp's rows in order.
__device__ __forceinline__ bool sort_short_keys(const LaneRow& row, Order& order) {
    Key keys[ITEMS], least = kLastKey, most = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        keys[i] = row.key(row.position(i));
        least = min(least, keys[i]), most = max(most, row.position(i) < row.width ? keys[i] : 0);
    }
#pragma unroll
    for (int flip = LANES / 2; flip; flip /= 2)
        least = min(least, from_lane(least, flip)), most = max(most, from_lane(most, flip));
    const int unused = __clzll((most - least) | 1) - (64 - kKeyBits);

    unsigned entries[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const unsigned top = row.position(i) < row.width ? (keys[i] - least) << unused >> (kKeyBits - 32) : ~0u;
        entries[i] = __byte_perm(top, row.position(i), 0x3214);
    }
    sort(entries);

    const unsigned before = __shfl_up_sync(kWholeWarp, entries[ITEMS - 1], 1);
    bool wrong = false;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const unsigned previous = i ? entries[i - 1] : before;
        if ((i || lane() % LANES) && (previous ^ entries[i]) < 256 && (entries[i] & 255) < row.width)
            wrong |= row.key(previous & 255) > row.key(entries[i] & 255);
        order.at[i] = static_cast<unsigned char>(entries[i]);
    }
    return !__ballot_sync(kWholeWarp, wrong);
}
#endif

// LANES lanes own a row, with ITEMS entries each in registers. Both are powers of two.
extern "C" __global__ void sort_in_warp(const Raw* __restrict__ in, const int* __restrict__ in_indices,
                                        Raw* __restrict__ values, INDEX* __restrict__ indices, size_t rows,
                                        unsigned width, Divisor k, RowLayout layout) {
    const size_t first_row = (size_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32 * kRowsInWarp;
    if (first_row >= rows) return;
    const unsigned own_rows = min(rows - first_row, size_t(kRowsInWarp)), own_row = lane() / LANES;
    in += layout.start(first_row, width);

    const LaneRow row{in + layout.distance(first_row, own_row, width), own_row < own_rows ? width : 0, layout.step()};
    Order own;
#if SHORT_KEYS
    if (!sort_short_keys(row, own))
#endif
        own = sort_whole_keys(row);

    // The order passes through shared memory, so that adjacent lanes write adjacent results.
    unsigned char* const order = reinterpret_cast<unsigned char*>(shared_memory) + threadIdx.x / 32 * 32 * ITEMS;
    store_shared<ITEMS>(order + lane() * ITEMS, reinterpret<Bits<unsigned char, ITEMS>>(own));
    __syncwarp();

    const size_t first_result = layout.start(first_row, k.value);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const unsigned result = i * 32 + lane();
        unsigned r = kRowsInWarp > 1 ? result : result >= k.value;
        const unsigned place = kRowsInWarp > 1 ? divmod_in_place(r, k) : result;
        if (r >= own_rows) break;
        const unsigned position = order[r * kPadded + place];
        const unsigned from = layout.distance(first_row, r, width) + position * layout.step();
        const size_t to = first_result + (STRIDED ? layout.distance(first_row, r, k.value) + place * layout.step() : result);
        values[to] = in[from];
        indices[to] = in_indices ? in_indices[first_row * width + from] : position;
    }
}

#else

// A wide row's block is alone on its multiprocessor, so no other work hides the wait when it reads the row again.
constexpr int kLoadsInFlight = 16;

struct Shared {
    unsigned tables, tile;
};

// A block owns a row, and sorts it by radix, a byte at a time from the lowest. An entry is one word: the position,
// under the 16 bits of its key that are being sorted. The next 16 are looked up by position, in the same shared memory.
extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1)
sort_in_block(const Raw* __restrict__ in, const int* __restrict__ in_indices, Raw* __restrict__ values,
              INDEX* __restrict__ indices, unsigned width, unsigned k, RowLayout layout, const Shared shared) {
    unsigned* const tables = shared_array<unsigned>(shared.tables);
    unsigned* const tile = shared_array<unsigned>(shared.tile);
    const int first = first_position(ITEMS), left = width - first, step = layout.step();
    in += layout.start(blockIdx.x, width) + first * step;

    const auto key_part = [&](int i, int shift) {
        const Key key = key_of(32 * i < left ? in[32 * i * step] : 0);
        return unsigned((32 * i < left ? key : kLastKey) >> shift) << 16;
    };

    unsigned entries[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) entries[i] = key_part(i, 0) | (first + 32 * i);

#pragma unroll 1
    for (int shift = 0; shift < kKeyBits; shift += 8) {
        if (shift > 0 && shift % 16 == 0) {
            __syncthreads();
#pragma unroll kLoadsInFlight
            for (int i = 0; i < ITEMS; i++) tile[first + 32 * i] = key_part(i, shift);
            __syncthreads();
#pragma unroll
            for (int i = 0; i < ITEMS; i++) entries[i] = tile[entries[i] & 0xffff] | (entries[i] & 0xffff);
        }
        rank_by_digit<ITEMS>(tables, 0x4442 + shift / 8 % 2,
                             [&](int i, unsigned byte) { return __byte_perm(entries[i], 0, byte); },
                             [&](int i, unsigned position) { tile[position] = entries[i]; }, [](unsigned) {});
        __syncthreads();
#pragma unroll
        for (int i = 0; i < ITEMS; i++) entries[i] = tile[first + 32 * i];
    }

    Raw* const row = reinterpret_cast<Raw*>(tile);
    __syncthreads();
#pragma unroll kLoadsInFlight
    for (int i = 0; i < ITEMS; i++)
        if (32 * i < left) row[first + 32 * i] = in[32 * i * step];
    __syncthreads();
    const size_t first_result = layout.start(blockIdx.x, k) + first * step;
    values += first_result, indices += first_result;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        if (32 * i >= int(k) - first) break;
        const unsigned position = entries[i] & 0xffff;
        values[32 * i * step] = row[position];
        indices[32 * i * step] = in_indices ? in_indices[size_t(blockIdx.x) * width + position] : position;
    }
}

#endif
