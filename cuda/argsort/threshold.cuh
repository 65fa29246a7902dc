// Finds the k-th key without sorting: a byte at a time from the highest, counting the digits of the keys still in play.
#pragma once
#include "sorting.cuh"

// The keys whose bits from `shift` up are below those of `prefix` are wanted, and the first `ties` of those with equal.
struct Threshold {
    unsigned ties;  // k, at first
    Key prefix = 0;
    int shift = kKeyBits - 8;

    // Adds a key's next digit to a table in shared memory, if its higher ones are those of the prefix.
    __device__ __forceinline__ void count(Key key, unsigned* table) const {
        if (const Key digit = (key ^ prefix) >> shift; digit < kDigits) atomicAdd(table + digit, 1u);
    }

    // Takes the next digit from those counts, and returns whether it is the last that is needed. A whole warp calls it.
    __device__ __forceinline__ bool narrow(const unsigned* table) {
        const PerDigit starts = PerDigit::read(table).starts();
        unsigned digit = 0, start = 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (starts.at[i] < ties) digit = 8 * lane() + i, start = starts.at[i];
        const int holder = __popc(__ballot_sync(kWholeWarp, starts.at[0] < ties)) - 1;
        digit = __shfl_sync(kWholeWarp, digit, holder);
        ties -= __shfl_sync(kWholeWarp, start, holder);
        prefix |= Key(digit) << shift;
        if (shift == 0 || table[digit] == ties) return true;
        shift -= 8;
        return false;
    }

    __device__ __forceinline__ Key last_tie() const { return prefix | ((Key(1) << shift) - 1); }
};
