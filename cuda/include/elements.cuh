// Element types: the type that each is accumulated in, vector access, and the rounding of results.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class Element> struct AccumulatorFor { using type = float; };
template <> struct AccumulatorFor<double> { using type = double; };
template <class Element> using AccumulatorOf = typename AccumulatorFor<Element>::type;

template <int Bytes> struct Word;
template <> struct Word<1> { using type = unsigned char; };
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// N adjacent elements as the raw bits of one access, which keeps 16-bit elements two to a register.
template <class Element, int N> using Bits = typename Word<N * sizeof(Element)>::type;

template <class Element, int N>
struct Values {
    Element at[N];
};

template <class To, class From>
__device__ __forceinline__ To reinterpret(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void*>(&to), &from, sizeof to);
    return to;
}

// Returns the `value` of the lane whose number is this one's xor `flip`. The whole warp calls it.
template <class Value>
__device__ __forceinline__ Value from_lane(Value value, int flip) {
    auto words = reinterpret<Values<unsigned, sizeof(Value) / 4>>(value);
#pragma unroll
    for (unsigned& word : words.at) word = __shfl_xor_sync(~0u, word, flip);
    return reinterpret<Value>(words);
}

// Returns the sum of `value` over a warp, to every lane. It is added up in a fixed order, so it repeats to the bit.
template <class Number>
__device__ __forceinline__ Number sum_of_all_lanes(Number value) {
    for (int flip = 16; flip; flip /= 2) value += from_lane(value, flip);
    return value;
}

template <int N, class Element>
__device__ __forceinline__ Bits<Element, N> load(const Element* from) {
    return *reinterpret_cast<const Bits<Element, N>*>(from);
}

// Loads from an array in global memory that the kernel does not write. Where `wanted` is false, it gives zeros.
template <int N, class Element>
__device__ __forceinline__ Bits<Element, N> load_input(const Element* from, bool wanted = true) {
    return wanted ? __ldg(reinterpret_cast<const Bits<Element, N>*>(from)) : Bits<Element, N>{};
}

template <int N, class Element>
__device__ __forceinline__ void store(Element* to, Bits<Element, N> bits) {
    *reinterpret_cast<Bits<Element, N>*>(to) = bits;
}

// Names its instruction, because nvcc splits plain vector stores to shared memory into single words.
template <int N, class Element>
__device__ __forceinline__ void store_shared(Element* to, Bits<Element, N> bits) {
#ifdef __CUDA_ARCH__
    const unsigned address = __cvta_generic_to_shared(to);
    if constexpr (sizeof bits == 16)
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(bits.x), "r"(bits.y), "r"(bits.z),
                     "r"(bits.w) : "memory");
    else if constexpr (sizeof bits == 8)
        asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(bits.x), "r"(bits.y) : "memory");
    else
#endif
        *reinterpret_cast<Bits<Element, N>*>(to) = bits;
}

// And it splits those to global memory where a kernel did the aligning itself.
template <int N, class Element>
__device__ __forceinline__ void store_global(Element* to, Bits<Element, N> bits) {
#ifdef __CUDA_ARCH__
    __stwb(reinterpret_cast<Bits<Element, N>*>(to), bits);
#else
    store<N>(to, bits);
#endif
}

// Returns from + steps * stride, for a constant `steps`, in one instruction. Left to itself, nvcc takes two, and keeps
// every multiple of the stride in a pair of registers.
template <class Element>
__device__ __forceinline__ Element* advance(Element* from, int steps, int stride) {
#ifdef __CUDA_ARCH__
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(stride), "r"(steps * int(sizeof(Element))));
    __builtin_assume(__isGlobal(from));
    return from;
#else
    return from + (long long)steps * stride;
#endif
}

// Conversions of two 16-bit elements at once, which is one instruction where two single ones are three.
__device__ __forceinline__ float2 widen_pair(unsigned bits, __half) {
    return __half22float2(reinterpret<__half2>(bits));
}
__device__ __forceinline__ float2 widen_pair(unsigned bits, __nv_bfloat16) {
    return {reinterpret<float>(bits << 16), reinterpret<float>(bits & 0xffff0000u)};
}
__device__ __forceinline__ unsigned round_pair(float a, float b, __half) {
    return reinterpret<unsigned>(__floats2half2_rn(a, b));
}
__device__ __forceinline__ unsigned round_pair(float a, float b, __nv_bfloat16) {
    return reinterpret<unsigned>(__floats2bfloat162_rn(a, b));
}

template <class Element, int N>
__device__ __forceinline__ void widen(Bits<Element, N> bits, AccumulatorOf<Element>* to) {
    if constexpr (sizeof(Element) == 2 && N > 1) {
        const auto pairs = reinterpret<Values<unsigned, N / 2>>(bits);
#pragma unroll
        for (int i = 0; i < N / 2; i++) {
            const float2 pair = widen_pair(pairs.at[i], Element());
            to[2 * i] = pair.x, to[2 * i + 1] = pair.y;
        }
    } else {
        const auto elements = reinterpret<Values<Element, N>>(bits);
#pragma unroll
        for (int i = 0; i < N; i++) to[i] = AccumulatorOf<Element>(elements.at[i]);
    }
}

template <class Element, int N>
__device__ __forceinline__ Bits<Element, N> round_to(const AccumulatorOf<Element>* from) {
    if constexpr (sizeof(Element) == 2 && N > 1) {
        Values<unsigned, N / 2> pairs;
#pragma unroll
        for (int i = 0; i < N / 2; i++) pairs.at[i] = round_pair(from[2 * i], from[2 * i + 1], Element());
        return reinterpret<Bits<Element, N>>(pairs);
    } else {
        Values<Element, N> elements;
#pragma unroll
        for (int i = 0; i < N; i++) elements.at[i] = Element(from[i]);
        return reinterpret<Bits<Element, N>>(elements);
    }
}
