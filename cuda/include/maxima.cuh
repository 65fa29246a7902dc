// Comparisons that say what NaN does.
#pragma once
#include <math.h>

#include "elements.cuh"

constexpr float kLowest = -INFINITY;

enum class Nan { wins, loses };

// Whether `value` takes the lead from `best`, which came before it. If NaN loses, `best` is never NaN.
template <Nan nan, class Sum>
__device__ __forceinline__ bool beats(Sum value, Sum best) {
    return nan == Nan::wins ? !(value <= best) & (best == best) : value > best;
}

// The greater, or NaN if either is.
__device__ __forceinline__ __half greater(__half a, __half b) { return __hmax_nan(a, b); }
__device__ __forceinline__ __nv_bfloat16 greater(__nv_bfloat16 a, __nv_bfloat16 b) { return __hmax_nan(a, b); }
template <class Element>
__device__ __forceinline__ Element greater(Element a, Element b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof a == 4) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    else
#endif
        a = beats<Nan::wins>(b, a) ? b : a;
    return a;
}
