// What the sorting kernels share: an unsigned key for each value, and the stable ranking of a block's items by one byte.
//
// Values are only ever moved as bits, so NaN's payload and the sign of zero arrive as they were.
#pragma once
#include "divide.cuh"
#include "elements.cuh"

using Raw = RAW;  // an unsigned integer of the elements' size
using Key = decltype(Raw() + 0u);

constexpr int kKeyBits = 8 * sizeof(Raw);
constexpr Key kLastKey = Raw(~Raw(0));  // for padding, which comes last in a row and so stays behind its equals
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kDigits = DIGITS;
static_assert(kDigits == 256, "a digit is a byte of the key");

constexpr Key kSign = Key(1) << (kKeyBits - 1), kInfinity = INFINITY_BITS;  // 0 for integers
constexpr Key kIntegerFlip = (SIGNED ? kSign : 0) ^ (DESCENDING ? kLastKey : 0);

// Keys rise in the order of the result. Both zeros have one key, and so do all NaNs, beyond infinity's.
__device__ __forceinline__ constexpr Key key_of(Raw value) {
    if (!kInfinity) return value ^ kIntegerFlip;
    const Key magnitude = value & (kSign - 1);
    const Key key = magnitude > kInfinity ? kSign + kInfinity + 1 : value & kSign ? kSign - magnitude : kSign + magnitude;
    return DESCENDING ? Raw(-key) : key;
}

__device__ __forceinline__ bool has_one_value(Key key) {
    return !kInfinity || (key != key_of(0) && key != key_of(Raw(kInfinity + 1)));
}

__device__ __forceinline__ Raw value_of(Key key) {
    if (!kInfinity) return key ^ kIntegerFlip;
    const Key rising = DESCENDING ? Raw(-key) : key;
    return rising >= kSign ? rising - kSign : kSign | (kSign - rising);
}

__device__ __forceinline__ unsigned digit_of(Key key, unsigned byte) {
    return sizeof key == 4 ? __byte_perm(key, 0, 0x4440 + byte) : key >> 8 * byte & 255;
}

__device__ __forceinline__ unsigned lane() { return threadIdx.x % 32; }

// Each warp has a stretch of its block's tile, and takes 32 adjacent items at a time: a thread's item i is at
// first_position(items) + 32 * i.
__device__ __forceinline__ int first_position(int items) { return threadIdx.x / 32 * 32 * items + lane(); }

// Returns the sum of `value` over the lower lanes.
__device__ __forceinline__ unsigned sum_of_lower_lanes(unsigned value) {
    unsigned sum = value;
#pragma unroll
    for (unsigned step = 1; step < 32; step *= 2) {
        const unsigned lower = __shfl_up_sync(kWholeWarp, sum, step);
        if (lane() >= step) sum += lower;
    }
    return sum - value;
}

// One number for each digit, spread over a warp: a lane has eight adjacent digits.
struct PerDigit {
    unsigned at[8];

    static __device__ __forceinline__ PerDigit read(const unsigned* table) {
        const unsigned* const own = table + 8 * lane();
        return reinterpret<PerDigit>(Values<uint4, 2>{{load<4>(own), load<4>(own + 4)}});
    }
    __device__ __forceinline__ void write_shared(unsigned* table) const {
        const auto halves = reinterpret<Values<uint4, 2>>(*this);
        store_shared<4>(table + 8 * lane(), halves.at[0]), store_shared<4>(table + 8 * lane() + 4, halves.at[1]);
    }
    // Turns the count of each digit into the count of all lower digits.
    __device__ __forceinline__ PerDigit starts() const {
        PerDigit result;
        unsigned sum = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) result.at[i] = sum, sum += at[i];
        sum = sum_of_lower_lanes(sum);
#pragma unroll
        for (int i = 0; i < 8; i++) result.at[i] += sum;
        return result;
    }
};

// One instruction, where nvcc would take two.
__device__ __forceinline__ unsigned in_all(unsigned a, unsigned b, unsigned c) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, %2, 0x80;" : "+r"(a) : "r"(b), "r"(c));
    return a;
#else
    return a & b & c;
#endif
}

// Returns the lanes whose digit is this lane's. With `match.any` in place of these votes, a sort takes twice as long.
__device__ __forceinline__ unsigned lanes_with(unsigned digit) {
    unsigned agree[8];
#pragma unroll
    for (int bit = 0; bit < 8; bit++) {
#ifdef __CUDA_ARCH__
        // Logic is the busiest unit, so a multiplication does the "not", by a -1 that the compiler cannot see.
        asm volatile("{ .reg .pred set; .reg .b32 votes; and.b32 votes, %1, %2; setp.ne.u32 set, votes, 0;"
                     "vote.sync.ballot.b32 votes, set, 0xffffffff; @!set mad.lo.u32 votes, votes, %3, %3;"
                     "mov.b32 %0, votes; }"
                     : "=r"(agree[bit]) : "r"(digit), "r"(1u << bit), "r"(-gridDim.y));
#else
        agree[bit] = __ballot_sync(kWholeWarp, digit >> bit & 1) ^ (digit >> bit & 1 ? 0 : kWholeWarp);
#endif
    }
    return in_all(in_all(agree[0], agree[1], agree[2]), in_all(agree[3], agree[4], agree[5]), agree[6]) & agree[7];
}

// Calls place(i, position) with the place of each of a thread's items in a stable sort of the tile by
// digit_of(i, selector). `tables` has one of kDigits numbers for each warp, after one in which this leaves the count
// of each digit. The thread that works out a count calls counted(count) at once. Every thread has passed a barrier by
// the first call of `place`.
template <int Items, class DigitOf, class Place, class Counted>
__device__ __forceinline__ void rank_by_digit(unsigned* tables, unsigned selector, DigitOf digit_of, Place place,
                                              Counted counted) {
    unsigned* const own = tables + (1 + threadIdx.x / 32) * kDigits;
    PerDigit{}.write_shared(own);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Items; i++) atomicAdd(own + digit_of(i, selector), 1u);
    __syncthreads();

    for (unsigned digit = threadIdx.x; digit < kDigits; digit += blockDim.x) {
        unsigned sum = 0;
#pragma unroll 4
        for (unsigned warp = 1; warp <= blockDim.x / 32; warp++) {
            const unsigned count = tables[warp * kDigits + digit];
            tables[warp * kDigits + digit] = sum, sum += count;
        }
        tables[digit] = sum, counted(sum);
    }
    __syncthreads();

    PerDigit next = PerDigit::read(tables).starts();
    const PerDigit in_lower_warps = PerDigit::read(own);
#pragma unroll
    for (int i = 0; i < 8; i++) next.at[i] += in_lower_warps.at[i];
    next.write_shared(own);
    __syncwarp();

    // Hidden from the compiler, which would otherwise keep every digit in a register from the first time.
    selector = __shfl_sync(kWholeWarp, selector, 0);
    const unsigned below = (1u << lane()) - 1;
#pragma unroll
    for (int i = 0; i < Items; i++) {
        const unsigned digit = digit_of(i, selector), peers = lanes_with(digit);
        const unsigned position = own[digit] + __popc(peers & below);
        __syncwarp();
        if (!(peers & (~below << 1))) own[digit] = position + 1;
        __syncwarp();
        place(i, position);
    }
}
