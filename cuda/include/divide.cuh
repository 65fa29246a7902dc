// Index arithmetic. Kernels divide by magic numbers, and count in 32 bits unless the plan sets WIDE_INDEX.
#pragma once

#if WIDE_INDEX
using Index = unsigned long long;
using Offset = long long;
#else
using Index = unsigned;
using Offset = int;
#endif

// Made by pycudaops.core.magic.divisor.
struct Divisor {
    unsigned long long value;
    unsigned long long multiplier;  // up to 33 bits
    unsigned long long wide_multiplier;
    unsigned shift, wide_shift;  // what is left of each shift after the product's low half is dropped
};

__device__ __forceinline__ unsigned divide(unsigned n, const Divisor& d) {
    const unsigned low = unsigned(d.multiplier), high = unsigned(d.multiplier >> 32);
    return unsigned((__umulhi(n, low) + (unsigned long long)n * high) >> d.shift);
}

// `n` is below 2^63.
__device__ __forceinline__ unsigned long long divide(unsigned long long n, const Divisor& d) {
    return __umul64hi(2 * n, d.wide_multiplier) >> d.wide_shift;
}

// Splits off the fastest coordinate of a flat index: returns n % d, and leaves n / d in n.
template <class Count>
__device__ __forceinline__ Count peel(Count& n, const Divisor& d) {
    const Count whole = n;
    n = divide(n, d);
    return whole - n * Count(d.value);
}

__device__ __forceinline__ Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
