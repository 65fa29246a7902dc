// Division by a number that is known when the kernel is launched, as a multiplication and a shift.
#pragma once

// Made by pycudaops.extend.divisor.
struct Divisor {
    unsigned long long value;
    unsigned long long multiplier;  // up to 33 bits
    unsigned long long wide_multiplier;
    unsigned shift, wide_shift;  // what is left of each shift after the product's low half is dropped
};

// Returns n / d, rounded towards zero as C++ does. It is exact for every 32-bit number, and for a 64-bit one whose
// magnitude is below 2^63.
template <class Integer>
__device__ __forceinline__ Integer divide(Integer n, const Divisor& d) {
    if constexpr (Integer(-1) < Integer(0)) {
        const unsigned long long magnitude = n < 0 ? 0ull - n : n;
        const Integer quotient = sizeof n > 4 ? divide(magnitude, d) : divide(unsigned(magnitude), d);
        return n < 0 ? 0ull - quotient : quotient;
    } else if constexpr (sizeof n > 4) {
        return __umul64hi(2ull * n, d.wide_multiplier) >> d.wide_shift;
    } else {
        const unsigned low = unsigned(d.multiplier), high = unsigned(d.multiplier >> 32);
        return unsigned((__umulhi(n, low) + (unsigned long long)n * high) >> d.shift);
    }
}

template <class Integer>
struct DivMod {
    Integer quotient, remainder;
};

template <class Integer>
__device__ __forceinline__ DivMod<Integer> divmod(Integer n, const Divisor& d) {
    const Integer quotient = divide(n, d);
    return {quotient, Integer(n - quotient * Integer(d.value))};
}

// Returns n % d, and leaves n / d in `n`. Successive calls split a flat index into its coordinates, the fastest first.
template <class Integer>
__device__ __forceinline__ Integer divmod_in_place(Integer& n, const Divisor& d) {
    const DivMod<Integer> result = divmod(n, d);
    n = result.quotient;
    return result.remainder;
}
