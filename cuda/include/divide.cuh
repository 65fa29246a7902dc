// Index arithmetic. Kernels count in 32 bits and divide by magic numbers, unless the plan sets WIDE_INDEX.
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
    unsigned long long shift;       // what is left of the shift after the product's low word is dropped
};

__device__ __forceinline__ unsigned divide(unsigned n, const Divisor& d) {
    const unsigned low = unsigned(d.multiplier), high = unsigned(d.multiplier >> 32);
    return unsigned((__umulhi(n, low) + (unsigned long long)n * high) >> unsigned(d.shift));
}

__device__ __forceinline__ unsigned long long divide(unsigned long long n, const Divisor& d) { return n / d.value; }

// Splits off the fastest coordinate of a flat index: returns n % d, and leaves n / d in n.
template <class Count>
__device__ __forceinline__ Count peel(Count& n, const Divisor& d) {
    const Count whole = n;
    n = divide(n, d);
    return whole - n * Count(d.value);
}

__device__ __forceinline__ Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
