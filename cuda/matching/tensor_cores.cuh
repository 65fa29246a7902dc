// A warp's product of float16 tiles, summed in float32.
//
// Lane l is member l % 4 of group l / 4. It holds 4 of the 16 terms, the same ones of every operand, for rows `group`
// and `group + 8` of the left tile and for row `group` of the right. It gets the products of those two left rows with
// right rows 2 * member and 2 * member + 1.
#pragma once
#include "elements.cuh"

#if __CUDA_ARCH__ >= 750 && !(defined(IMITATED_ARCH) && IMITATED_ARCH < 750)
#define HAS_SMALL_MMA 1
#else
#define HAS_SMALL_MMA 0
#endif

#if defined(__CUDACC__) && !HAS_SMALL_MMA
// A V100 has no instruction for these tiles. Each lane multiplies its own terms, and the members of a group add up
// theirs. If this were inlined at every product, a kernel would take ten seconds more to compile.
__device__ __noinline__ Values<float, 4> multiply_by_shuffles(uint2 upper, uint2 lower, uint2 right) {
    Values<float, 4> products{};
    float left[2][4];
    widen<__half, 4>(upper, left[0]), widen<__half, 4>(lower, left[1]);
    const int member = threadIdx.x % 4;
#pragma unroll
    for (int row = 0; row < 8; row++) {
        float terms[4];
        const int holder = 4 * row + member;
        widen<__half, 4>(uint2{__shfl_sync(~0u, right.x, holder), __shfl_sync(~0u, right.y, holder)}, terms);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float sum = 0;
#pragma unroll
            for (int k = 0; k < 4; k++) sum += left[half][k] * terms[k];
            sum += __shfl_xor_sync(~0u, sum, 1);
            sum += __shfl_xor_sync(~0u, sum, 2);
            if (member == row / 2) products.at[2 * half + row % 2] = sum;
        }
    }
    return products;
}
#endif

__device__ __forceinline__ void multiply_add(float (&sums)[4], uint2 upper, uint2 lower, uint2 right) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y));
#elif HAS_SMALL_MMA
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y));
#elif defined(__CUDACC__)
    const Values<float, 4> products = multiply_by_shuffles(upper, lower, right);
#pragma unroll
    for (int n = 0; n < 4; n++) sums[n] += products.at[n];
#else
    // Under emulation a shuffle is slow, and one warp runs at a time.
    static float rows[24][16];
    const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    widen<__half, 4>(upper, rows[group] + 4 * member), widen<__half, 4>(lower, rows[group + 8] + 4 * member);
    widen<__half, 4>(right, rows[group + 16] + 4 * member);
    __syncwarp();
    for (int n = 0; n < 4; n++)
        for (int k = 0; k < 16; k++) sums[n] += rows[group + n / 2 * 8][k] * rows[16 + 2 * member + n % 2][k];
    __syncwarp();
#endif
}
