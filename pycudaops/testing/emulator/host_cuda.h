// CUDA's keywords and intrinsics for g++. What is not here fails to compile, by its name.
#pragma once
#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>
#include <utility>

// NVIDIA's own element and vector types compile as plain C++. They come with hundreds of static functions, which g++
// would compile for every kernel, used or not, unless they are to be optimised.
#pragma GCC push_options
#pragma GCC optimize("O1")
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#pragma GCC pop_options

#include "scheduler.h"

// g++ ignores these attributes. They are how nvcc's preprocessor spells them, and how kernels are found.
#undef __global__
#define __global__ __attribute__((global))
#undef __launch_bounds__
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#undef __shared__  // compiler.py rewrites these declarations.
#undef __maxnreg__
#define __maxnreg__(...)
#undef __grid_constant__
#define __grid_constant__
#undef __noinline__
#define __noinline__
#define __assert_fail(...) host::fail("a failed assertion")

constexpr int warpSize = 32;

namespace host {

template <class To, class From>
To bits_as(const From& from) {
    To to = {};
    memcpy(static_cast<void*>(&to), &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T>
T take(const char* buffer, size_t& offset) {
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    alignas(T) char value[sizeof(T)];
    memcpy(value, buffer + offset - sizeof(T), sizeof(T));
    return reinterpret_cast<T&>(value);
}

// Braces make the reads of the arguments happen in order.
template <class... A>
struct Call {
    Call(void (*kernel)(A...), A... values) { kernel(values...); }
};

// Calls a kernel with arguments that are packed as the driver takes them.
template <class... A>
void unpack_and_call(void (*kernel)(A...), const char* buffer) {
    size_t offset = 0;
    Call<A...>{kernel, take<A>(buffer, offset)...};
}

// A lane that takes no part gives all ones, where a GPU's value is undefined.
template <class T>
T shuffle(unsigned mask, T value, unsigned source) {
    static_assert(sizeof(T) <= sizeof(Word), "a shuffle moves at most 8 bytes");
    const Word* const words = meet_in_warp(mask, bits_as<Word>(value));
    return bits_as<T>(mask >> source & 1 ? words[source] : ~Word(0));
}

// Folds the values of the lanes that take part, calling step(so_far, value) for each.
template <class T, class Step>
T fold(unsigned mask, T value, T so_far, Step step) {
    const Word* const words = meet_in_warp(mask, bits_as<Word>(value));
    for (unsigned i = 0; i < 32; i++)
        if (mask >> i & 1) so_far = step(so_far, bits_as<T>(words[i]));
    return so_far;
}

// CUDA's conversions to integers saturate, and make NaN 0.
template <class Integer>
Integer saturate(double whole, Integer least, Integer most) {
    return whole != whole ? 0 : whole <= least ? least : whole >= most ? most : Integer(whole);
}

template <class T>
using Same = std::common_type_t<T>;  // keeps an argument out of the deduction of T

}  // namespace host

// Barriers and fences. Only one thread runs at a time, so memory is always in order.
inline void __syncthreads(int line = __builtin_LINE()) { host::meet_in_block(line, false); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) { return host::meet_in_block(line, vote).yes; }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) { return host::meet_in_block(line, vote).yes > 0; }
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) { return !host::meet_in_block(line, !vote).yes; }
inline void __syncwarp(unsigned mask = ~0u) { host::meet_in_warp(mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __trap() { host::fail("a trap"); }

// Votes, shuffles and reductions.
inline unsigned __ballot_sync(unsigned mask, int vote) {
    const host::Word* const words = host::meet_in_warp(mask, vote != 0);
    return host::lanes_with(1, words, mask);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
    const host::Word* const words = host::meet_in_warp(mask, host::bits_as<host::Word>(value));
    return host::lanes_with(host::bits_as<host::Word>(value), words, mask);
}
template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return host::shuffle(mask, value, host::lane() & -width | source & width - 1);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step, int width = 32) {
    return host::shuffle(mask, value, host::lane() - (host::lane() % width >= step ? step : 0));
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned step, int width = 32) {
    return host::shuffle(mask, value, host::lane() + (host::lane() % width + step < width ? step : 0));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    const unsigned lane = host::lane(), source = lane ^ flip;
    return host::shuffle(mask, value, source <= (lane | width - 1) ? source : lane);
}

// CUDA's min and max take mixed types, and pass over a NaN.
template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) { return a < b || a != a ? b : a; }

#define HOST_REDUCTION(name, first, step) \
    template <class T>                    \
    T name(unsigned mask, T value) { return host::fold(mask, value, T(first), [](T a, T b) -> T { return step; }); }
HOST_REDUCTION(__reduce_add_sync, 0, a + b)
HOST_REDUCTION(__reduce_min_sync, value, min(a, b))
HOST_REDUCTION(__reduce_max_sync, value, max(a, b))
HOST_REDUCTION(__reduce_and_sync, value, a & b)
HOST_REDUCTION(__reduce_or_sync, 0, a | b)
HOST_REDUCTION(__reduce_xor_sync, 0, a ^ b)

#define HOST_ATOMIC(name, next)                 \
    template <class T>                          \
    T name(T* address, host::Same<T> value) {   \
        const T old = *address;                 \
        return *address = next, old;            \
    }
HOST_ATOMIC(atomicAdd, old + value)
HOST_ATOMIC(atomicSub, old - value)
HOST_ATOMIC(atomicExch, value)
HOST_ATOMIC(atomicMin, min(old, value))
HOST_ATOMIC(atomicMax, max(old, value))
HOST_ATOMIC(atomicAnd, old & value)
HOST_ATOMIC(atomicOr, old | value)
HOST_ATOMIC(atomicXor, old ^ value)
HOST_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
HOST_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
template <class T>
T atomicCAS(T* address, host::Same<T> expected, host::Same<T> value) {
    return std::exchange(*address, *address == expected ? value : *address);
}

// Loads and stores with hints for the cache.
template <class T> T __ldg(const T* from) { return *from; }
template <class T> T __ldca(const T* from) { return *from; }
template <class T> T __ldcg(const T* from) { return *from; }
template <class T> T __ldcs(const T* from) { return *from; }
template <class T> void __stcg(T* to, host::Same<T> value) { *to = value; }
template <class T> void __stcs(T* to, host::Same<T> value) { *to = value; }

// Integers.
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline unsigned __brev(unsigned bits) {
    unsigned result = 0;
    for (int i = 0; i < 32; i++) result |= (bits >> i & 1) << 31 - i;
    return result;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= ((host::Word(high) << 32 | low) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return result;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) { return (host::Word(high) << 32 | low) << n % 32 >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) { return (host::Word(high) << 32 | low) >> n % 32; }
inline unsigned __vsadu4(unsigned a, unsigned b) {
    unsigned sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += abs(int(a >> shift & 255) - int(b >> shift & 255));
    return sum;
}
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return host::Word(a) * b >> 32; }
inline host::Word __umul64hi(host::Word a, host::Word b) { return (unsigned __int128)a * b >> 64; }

// Conversions.
inline int __float_as_int(float x) { return host::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return host::bits_as<unsigned>(x); }
inline float __int_as_float(int x) { return host::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return host::bits_as<float>(x); }
inline long long __double_as_longlong(double x) { return host::bits_as<long long>(x); }
inline double __longlong_as_double(long long x) { return host::bits_as<double>(x); }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline float __double2float_rn(double x) { return x; }
#define HOST_ROUNDING(mode, round)                                                                \
    inline int __float2int_##mode(float x) { return host::saturate(round(x), INT_MIN, INT_MAX); } \
    inline unsigned __float2uint_##mode(float x) { return host::saturate(round(x), 0u, UINT_MAX); }
HOST_ROUNDING(rn, rint)
HOST_ROUNDING(rz, trunc)
HOST_ROUNDING(rd, floor)
HOST_ROUNDING(ru, ceil)

// Arithmetic. The fast approximations are exact here, and are macros as the C library has taken their names.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define __tanf tanf
#define __tanhf tanhf
#define rsqrtf __frsqrt_rn
#define rsqrt host_rsqrt
template <class T> auto host_rsqrt(T x) { return 1 / sqrt(x); }
inline float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
inline float __fsqrt_rn(float x) { return sqrt(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return min(max(x, 0.0f), 1.0f); }
inline float __fmaf_rn(float a, float b, float c) { return fma(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
#define HOST_ROUNDED(name, sign)                                       \
    inline float __f##name##_rn(float a, float b) { return a sign b; } \
    inline double __d##name##_rn(double a, double b) { return a sign b; }
HOST_ROUNDED(add, +)
HOST_ROUNDED(sub, -)
HOST_ROUNDED(mul, *)
HOST_ROUNDED(div, /)
