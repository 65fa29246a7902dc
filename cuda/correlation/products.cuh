// A warp's products of 16 left rows with 8 right rows: on tensor cores from sm_80, and otherwise by shuffles.
//
// Lane l is member l % 4 of group l / 4. It holds N terms of left rows `group` and `group + 8`, and the same N of right
// row `group`. A dot product takes its terms in any order, so those can be whatever one load gives. Sum n of the lane
// is for left row `group + n / 2 * 8` and right row `2 * member + n % 2`.
//
// Each class here is a left operand. It is multiplied with `Count` right ones at once, whose instructions take turns so
// that none waits for the one before it.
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

    template <int Count>
    __device__ __forceinline__ void multiply_add(Sum (*sums)[4], const Terms* right) const {
#pragma unroll
        for (int n = 0; n < 2 * Count; n++)
#pragma unroll
            for (int m = 0; m < 4; m++) {
                const int j = n % 2;
                const Terms terms = of_lane(right[n / 2], 4 * (2 * lane_member() + j) + m);
#pragma unroll
                for (int i = 0; i < N; i++) {
                    sums[n / 2][j] += Sum(rows[0][m].at[i]) * Sum(terms.at[i]);
                    sums[n / 2][2 + j] += Sum(rows[1][m].at[i]) * Sum(terms.at[i]);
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

    template <int Count>
    __device__ __forceinline__ void multiply_add(float (*sums)[4], const Terms* right) const {
#pragma unroll
        for (int n = 0; n < 2 * Count; n++) {
            const uint4 b = reinterpret<uint4>(right[n % Count]);
            if (n < Count) step(sums[n], first, b.x, b.y, Element());
            else step(sums[n - Count], second, b.z, b.w, Element());
        }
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
//
// A right operand is simply cut, which is quicker. The left one is rounded, which leaves the missing product no bias.
// An infinity that is split gives NaN, so whoever finds a NaN in these sums works them out again plainly.
template <int N, bool SplitsLeft, bool SplitsRight>
struct Tf32Rows {
    using Terms = Values<float, N>;
    float high[2][N], low[2][N];

    static __device__ __forceinline__ float cut(float x, unsigned half_step = 0) {
        return __uint_as_float((__float_as_uint(x) + half_step) & 0xffffe000);
    }

    __device__ __forceinline__ Tf32Rows(Terms upper, Terms lower) {
#pragma unroll
        for (int n = 0; n < 2 * N; n++) {
            const int r = n / N, i = n % N;
            const float x = (r ? lower : upper).at[i], rounded = cut(x, 0x1000);
            high[r][i] = SplitsLeft ? rounded : x, low[r][i] = x - high[r][i];
        }
    }

    static __device__ __forceinline__ void step(float (&sums)[4], const float (&a)[2][N], int i, float b0, float b1) {
        MMA("m16n8k8.row.col.f32.tf32.tf32", sums, __float_as_uint(a[0][i]), __float_as_uint(a[1][i]),
            __float_as_uint(a[0][i + 1]), __float_as_uint(a[1][i + 1]), __float_as_uint(b0), __float_as_uint(b1));
    }

    template <int Count>
    __device__ __forceinline__ void multiply_add(float (*sums)[4], const Terms* right) const {
        // Tensor cores round their sums towards zero, and over a long sum that adds up. So theirs are kept short.
        float parts[Count][4] = {};
        const auto each = [&](const float(&left)[2][N], auto part_of) {
#pragma unroll
            for (int i = 0; i < N; i += 2)
#pragma unroll
                for (int m = 0; m < Count; m++)
                    step(SplitsRight ? parts[m] : sums[m], left, i, part_of(right[m].at[i]),
                         part_of(right[m].at[i + 1]));
        };
        const auto upper = [](float x) { return SplitsRight ? cut(x) : x; };
        if (SplitsLeft) each(low, upper);
        if (SplitsRight) each(high, [](float x) { return x - cut(x); });
        each(high, upper);
#pragma unroll
        for (int n = 0; n < 4 * Count; n++)
            if (SplitsRight) sums[n / 4][n % 4] += parts[n / 4][n % 4];
    }
};

template <class Element, int N, bool, bool> struct RowsFor { using type = NarrowRows<Element>; };
template <int N, bool L, bool R> struct RowsFor<float, N, L, R> { using type = Tf32Rows<N, L, R>; };
template <int N, bool L, bool R> struct RowsFor<double, N, L, R> { using type = PlainRows<double, N>; };
#else
template <class Element, int N, bool, bool> struct RowsFor { using type = PlainRows<Element, N>; };
#endif

template <class Element, int N, bool SplitsLeft = true, bool SplitsRight = true>
using LeftRows = typename RowsFor<Element, N, SplitsLeft, SplitsRight>::type;
