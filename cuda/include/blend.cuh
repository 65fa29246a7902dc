// Writes results as `out = alpha * result + beta * out`, rounded once.
#pragma once
#include "elements.cuh"

#ifndef BLEND
#error "blend.cuh needs the macro BLEND"
#endif

// A plan passes `p.blend` for this, and sets BLEND to `p.blends`. Without BLEND, the arithmetic is compiled out.
template <class Element>
struct Blend {
    AccumulatorOf<Element> alpha, beta;

    __device__ __forceinline__ void write(Element* out, AccumulatorOf<Element> result) const { write<1>(out, &result); }

    // Writes N adjacent elements in one access, for which `out` must be aligned.
    template <int N>
    __device__ __forceinline__ void write(Element* out, const AccumulatorOf<Element>* result) const {
        store<N>(out, mix<N>(out, result));
    }

    // Returns what `write` would store. `out` is read only if beta is not 0.
    template <int N>
    __device__ __forceinline__ Bits<Element, N> mix(const Element* out, const AccumulatorOf<Element>* result) const {
#if BLEND
        AccumulatorOf<Element> mixed[N] = {};
        if (beta != 0) widen<Element, N>(load<N>(out), mixed);
#pragma unroll
        for (int i = 0; i < N; i++) mixed[i] = alpha * result[i] + beta * mixed[i];
        result = mixed;
#endif
        return round_to<Element, N>(result);
    }
};
