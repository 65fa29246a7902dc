// One axis of a resize: which inputs each output sums, and with what weights. pycudaops/layers/resize/axis.py is its
// twin in NumPy. "Input" and "output" are always those of the forward pass, whose weights the gradient transposes.
//
// Positions are rounded as in PyTorch's CUDA kernels. Far along an axis that rounding shows in the weights, and it
// decides which pixel is the nearest.
#pragma once
#include "elements.cuh"

using T = ELEMENT;
using Real = AccumulatorOf<T>;
using Position = POSITION;

enum Mode { nearest, linear, cubic, area };  // MODE is one of these names.

// The taps of each output, or 0 if their number grows with the step.
constexpr int kFixedTaps = ANTIALIAS || MODE == area ? 0 : MODE == nearest ? 1 : MODE == linear ? 2 : 4;

struct alignas(8) Span {
    int first, count;

    __device__ __forceinline__ int end() const { return first + count; }
};

// The intrinsics keep the compiler from fusing other operations than NumPy's twin does.
__device__ __forceinline__ float product(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double product(double a, double b) { return __dmul_rn(a, b); }
__device__ __forceinline__ float product_less(float a, float b, float c) { return __fmaf_rn(a, b, -c); }
__device__ __forceinline__ double product_less(double a, double b, double c) { return __dmul_rn(a, b) - c; }

// The triangle, or Keys' cubic, at a distance from its centre.
__device__ __forceinline__ Real kernel_at(Real distance) {
    const Real x = fabs(distance), a = ANTIALIAS ? -0.5 : -0.75;
    if (MODE == linear) return x < 1 ? 1 - x : 0;
    return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? a * (x - 1) * (x - 2) * (x - 2) : 0;
}

struct Axis {
    int inputs, outputs;
    Position step, centre, shift;  // Output d lies at (d + centre) * step - shift, where input i lies at i.
    Position support;              // Its taps are the inputs within this distance.
    Position inverse;              // of the step, or 0

    __device__ __forceinline__ int sources() const { return BACKWARD ? outputs : inputs; }
    __device__ __forceinline__ int results() const { return BACKWARD ? inputs : outputs; }
    __device__ __forceinline__ int clamped(int i) const { return min(max(i, 0), inputs - 1); }

    __device__ __forceinline__ Position from_edge(int d) const { return product(d + centre, step); }
    __device__ __forceinline__ Position position(int d) const { return product_less(d + centre, step, shift); }

    // The taps of output d, which may pass the ends of the axis. Neither of their ends ever moves back as d grows.
    __device__ __forceinline__ Span window(int d) const {
        if (MODE == nearest) return {int(float(from_edge(d))), 1};
        if (kFixedTaps) return {int(floor(position(d))) - (kFixedTaps / 2 - 1), kFixedTaps};
        if (MODE == area) {
            const unsigned long long start = (unsigned long long)d * inputs;
            const int first = start / unsigned(outputs);
            return {first, int((start + inputs - 1) / unsigned(outputs)) + 1 - first};
        }
        const int first = from_edge(d) - support + Position(0.5);
        return {first, int(from_edge(d) + support + Position(0.5)) - first};
    }

    __device__ __forceinline__ Span inputs_of(int d) const {
        const Span taps = window(d);
        return {clamped(taps.first), clamped(taps.end() - 1) + 1 - clamped(taps.first)};
    }

    // Returns the first output whose window passes a test. It starts from the output at `guess`, which is at most a
    // rounding error away.
    template <class Test>
    __device__ __forceinline__ int first_output(Position guess, Test passes) const {
        int d = min(max(__float2int_ru((guess + shift) * inverse - centre), 0), outputs);
#pragma unroll 1
        while (d > 0 && passes(window(d - 1))) d--;
#pragma unroll 1
        while (d < outputs && !passes(window(d))) d++;
        return d;
    }

    // The outputs that have input i as a tap. The inputs at the ends also stand for all that lies beyond them.
    __device__ __forceinline__ Span outputs_of(int i) const {
        const auto has_reached = [&](Span taps) { return taps.end() > i; };
        const auto has_passed = [&](Span taps) { return taps.first > i; };
        const int first = i == 0 ? 0 : first_output(i - support, has_reached);
        return {first, (i == inputs - 1 ? outputs : first_output(i + support, has_passed)) - first};
    }

    // What result j of this pass sums.
    __device__ __forceinline__ Span sources_of(int j) const { return BACKWARD ? outputs_of(j) : inputs_of(j); }

    // Calls visit(i, weight) once for each of `inputs_of(d)`.
    template <class Visit>
    __device__ __forceinline__ void for_each_input(int d, Visit visit) const {
        if constexpr (kFixedTaps > 0) {
            const int first = window(d).first;
            const Real fraction = position(d) - floor(position(d));
            Real weight = 0;
#pragma unroll
            for (int k = 0; k < kFixedTaps; k++) {  // Taps beyond an end add their weights to the last input's.
                weight += MODE == nearest ? 1 : kernel_at(k - (kFixedTaps / 2 - 1) - fraction);
                if (k == kFixedTaps - 1 || clamped(first + k) != clamped(first + k + 1))
                    visit(clamped(first + k), weight), weight = 0;
            }
        } else {  // Taps beyond an end are dropped, and the others are scaled to a sum of 1.
            const Span taps = inputs_of(d);
            const Position narrowing = step > 1 ? inverse : 1;
            const auto unscaled = [&](int i) {
                return MODE == area ? 1 : kernel_at(product(product_less(d + centre, step, i + shift), narrowing));
            };
            Real total = MODE == area ? taps.count : 0;
            for (int i = taps.first; MODE != area && i < taps.end(); i++) total += unscaled(i);
            const Real scale = total != 0 ? 1 / total : 1;
            for (int i = taps.first; i < taps.end(); i++) visit(i, unscaled(i) * scale);
        }
    }

    // Calls visit(source, weight) for each of `sources_of(j)`.
    template <class Visit>
    __device__ __forceinline__ void for_each_source(int j, Visit visit) const {
        if (!BACKWARD) return for_each_input(j, visit);
        const Span span = outputs_of(j);
        for (int d = span.first; d < span.end(); d++) {
            Real own = 0;
            for_each_input(d, [&](int i, Real weight) { own = i == j ? weight : own; });
            visit(d, own);
        }
    }
};

// What sums start from. Adding to -0 changes no number, so the nearest pixel is copied with its sign even if it is 0.
constexpr Real kEmptySum = MODE == nearest && !BACKWARD ? -0.0 : 0.0;
