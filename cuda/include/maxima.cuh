// Comparisons that say what NaN does.
#pragma once
#include <math.h>

#include "elements.cuh"

constexpr float kLowest = -INFINITY;

enum class Nan { wins, loses };

// Whether `value` takes the lead from `best`, which came before it. If NaN loses, `best` is never NaN.
template <Nan nan, class Accumulator>
__device__ __forceinline__ bool beats(Accumulator value, Accumulator best) {
    return nan == Nan::wins ? !(value <= best) & (best == best) : value > best;
}

// If NaN loses, the result is NaN only when both are.
template <Nan nan, class Element>
__device__ __forceinline__ Element greater(Element a, Element b) {
#if defined(__CUDACC__) && __CUDA_ARCH__ < 800  // Before nvcc 12.2, these cards lack `__hmax`.
    if constexpr (sizeof a == 2) a = greater<nan>(float(a), float(b));
#else
    if constexpr (sizeof a == 2) a = nan == Nan::wins ? __hmax_nan(a, b) : __hmax(a, b);
#endif
    else if constexpr (nan == Nan::loses) a = fmax(a, b);
#if __CUDA_ARCH__ >= 800
    else if constexpr (sizeof a == 4) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
#endif
    else a = beats<nan>(b, a) ? b : a;
    return a;
}
template <Nan nan, class Element>
__device__ __forceinline__ Element greatest(Element a, Element b, Element c) {
    return greater<nan>(greater<nan>(a, b), c);
}

// Whether `value` is the `maximum` of a set that holds it.
template <Nan nan, class Element>
__device__ __forceinline__ bool attains(Element value, Element maximum) {
    return value == maximum || (nan == Nan::wins && value != value);
}
