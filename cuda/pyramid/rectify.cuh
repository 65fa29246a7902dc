// What the matcher does to every level of its pyramid: scores are clipped at 0, and raised to POWER.
#pragma once
#include <math.h>

// This is `__powf` without its care for denormals, which is half its work.
__device__ __forceinline__ float rectify(float score) {
    score = fmax(score, 0.0f);
#ifdef __CUDA_ARCH__
    asm("lg2.approx.ftz.f32 %0, %0; mul.f32 %0, %0, %1; ex2.approx.ftz.f32 %0, %0;" : "+f"(score) : "f"(float(POWER)));
    return score;
#else
    return pow(score, float(POWER));
#endif
}
