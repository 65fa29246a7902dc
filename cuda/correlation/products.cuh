// A warp's products of 16 left rows with 8 right rows: on tensor cores from sm_80, and otherwise by shuffles.
//
// Lane l is member l % 4 of group l / 4. It holds N terms of left rows `group` and `group + 8`, and the same N of right
// row `group`. A dot product takes its terms in any order, so those can be whatever one load gives. Sum n of the lane is
// for left row `group + n / 2 * 8` and right row `2 * member + n % 2`.
//
// Each class here is a left operand, made once and then multiplied with many right ones.
#pragma once
#include "elements.cuh"

__device__ __forceinline__ int lane_group() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int lane_member() { return threadIdx.x % 4; }

// For float64, for older cards, and for the emulator.
template <class Element, int N>
struct PlainRows {
    using Terms = Values<Element, N>;
    using Sum = AccumulatorOf<Element>;
    Terms rows[2][4];  // by member

    static __device__ __forceinline__ Terms of_lane(Terms terms, int lane) {
        auto words = reinterpret<Values<unsigned long long, sizeof(Terms) / 8>>(terms);
#pragma unroll
        for (auto& word : words.at) word = __shfl_sync(~0u, word, lane);
        return reinterpret<Terms>(words);
    }

    __device__ __forceinline__ PlainRows(Terms upper, Terms lower) {
#pragma unroll
        for (int m = 0; m < 4; m++)
            rows[0][m] = of_lane(upper, 4 * lane_group() + m), rows[1][m] = of_lane(lower, 4 * lane_group() + m);
    }

    __device__ __forceinline__ void multiply_add(Sum (&sums)[4], Terms right) const {
#pragma unroll
        for (int j = 0; j < 2; j++)
#pragma unroll
            for (int m = 0; m < 4; m++) {
                const Terms terms = of_lane(right, 4 * (2 * lane_member() + j) + m);
#pragma unroll
                for (int i = 0; i < N; i++) {
                    sums[j] += Sum(rows[0][m].at[i]) * Sum(terms.at[i]);
                    sums[2 + j] += Sum(rows[1][m].at[i]) * Sum(terms.at[i]);
                }
            }
    }
};

#if __CUDA_ARCH__ >= 800 && !(defined(IMITATED_ARCH) && IMITATED_ARCH < 800)
#define MMA(shape_and_types, sums, a0, a1, a2, a3, b0, b1)                                                       \
    asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                             \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

template <class Element>
struct NarrowRows {
    using Terms = Values<Element, 8>;
    uint4 first, second;

    // The two rows must take turns in adjacent registers. If those were plain copies, ptxas would make them again for
    // every product, so they pass through an operation that it cannot see to be idle.
    __device__ __forceinline__ NarrowRows(Terms upper, Terms lower) {
        const uint4 u = reinterpret<uint4>(upper), l = reinterpret<uint4>(lower);
        const unsigned one = blockDim.y;
        first = {u.x * one, l.x * one, u.y * one, l.y * one}, second = {u.z * one, l.z * one, u.w * one, l.w * one};
    }

    __device__ __forceinline__ void multiply_add(float (&sums)[4], Terms terms) const {
        const uint4 right = reinterpret<uint4>(terms);
        step(sums, first, right.x, right.y, Element()), step(sums, second, right.z, right.w, Element());
    }
    static __device__ __forceinline__ void step(float (&sums)[4], uint4 a, unsigned b0, unsigned b1, __half) {
        MMA("m16n8k16.row.col.f32.f16.f16", sums, a.x, a.y, a.z, a.w, b0, b1);
    }
    static __device__ __forceinline__ void step(float (&sums)[4], uint4 a, unsigned b0, unsigned b1, __nv_bfloat16) {
        MMA("m16n8k16.row.col.f32.bf16.bf16", sums, a.x, a.y, a.z, a.w, b0, b1);
    }
};

// TF32 has float32's range, but only 11 bits. So a float32 is split into a high and a low part, and all products but
// low times low are added (Ootomo and Yokota, 2022). An operand that was widened from 16 bits needs no split.
template <int N, bool SplitsLeft, bool SplitsRight>
struct Tf32Rows {
    using Terms = Values<float, N>;
    // For the small products an infinity counts as 0, since a low part of the other sign would turn it into NaN.
    float high[2][N], finite[2][N], low[2][N];

    static __device__ __forceinline__ float rounded(float x) {
        return __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000);
    }

    __device__ __forceinline__ Tf32Rows(Terms upper, Terms lower) {
#pragma unroll
        for (int n = 0; n < 2 * N; n++) {
            const int r = n / N, i = n % N;
            const float x = (r ? lower : upper).at[i];
            const bool splits = SplitsLeft && fabsf(x) < 3.4e38f;  // The very largest would round to an infinity.
            high[r][i] = splits ? rounded(x) : x;
            finite[r][i] = splits ? rounded(x) : 0, low[r][i] = splits ? x - rounded(x) : 0;
        }
    }

    static __device__ __forceinline__ void step(float (&sums)[4], const float (&a)[2][N], int i, float b0, float b1) {
        MMA("m16n8k8.row.col.f32.tf32.tf32", sums, __float_as_uint(a[0][i]), __float_as_uint(a[1][i]),
            __float_as_uint(a[0][i + 1]), __float_as_uint(a[1][i + 1]), __float_as_uint(b0), __float_as_uint(b1));
    }

    __device__ __forceinline__ void multiply_add(float (&sums)[4], Terms right) const {
        // Tensor cores round their sums towards zero, and over a long sum that adds up. So theirs are kept short.
        float part[4] = {};
#pragma unroll
        for (int i = 0; i < N; i += 2) {
            const float b0 = right.at[i], b1 = right.at[i + 1];
            const float high0 = SplitsRight ? rounded(b0) : b0, high1 = SplitsRight ? rounded(b1) : b1;
            if (SplitsLeft) step(SplitsRight ? part : sums, low, i, high0, high1);
            if (SplitsRight) step(part, finite, i, b0 - high0, b1 - high1);
            step(SplitsRight ? part : sums, high, i, high0, high1);
        }
#pragma unroll
        for (int n = 0; SplitsRight && n < 4; n++) sums[n] += part[n];
    }
};

template <class Element, int N, bool SplitsLeft, bool SplitsRight> struct RowsFor { using type = NarrowRows<Element>; };
template <int N, bool L, bool R> struct RowsFor<float, N, L, R> { using type = Tf32Rows<N, L, R>; };
template <int N, bool L, bool R> struct RowsFor<double, N, L, R> { using type = PlainRows<double, N>; };
#else
template <class Element, int N, bool, bool> struct RowsFor { using type = PlainRows<Element, N>; };
#endif

template <class Element, int N, bool SplitsLeft = true, bool SplitsRight = true>
using LeftRows = typename RowsFor<Element, N, SplitsLeft, SplitsRight>::type;
