// A strided 1-D filter and its adjoint, unrolled into registers.
//
// Nothing here knows a padding mode. What lies outside the image is read as zero, and the plan folds the padding's
// weights onto the pixels that it repeats, so the few windows at each end have weights of their own.
#pragma once
#include "elements.cuh"

// One axis of the filter, cut into runs. A run is `Run` windows: forward, their results, and backward, the
// `Run * Stride` pixels that they step over. `Edge` windows at each end have their own weights, and reflection can
// move a weight up to `Reach` pixels outside its window.
template <bool Backward, int Window, int Stride, int Pad, int Edge, int Reach, int Run>
struct Axis {
    static constexpr int taps = Window + 2 * Reach, lead = Pad + Reach, kinds = 2 * Edge + 1;

    // Run r reads `inputs` elements from r * input_step - behind, and writes `outputs` from r * outputs.
    static constexpr int behind = Backward ? (taps - 1 - lead) / Stride : lead;
    static constexpr int input_step = Backward ? Run : Run * Stride;
    static constexpr int outputs = Backward ? Run * Stride : Run;
    static constexpr int inputs = Backward ? behind + (outputs - 1 + lead) / Stride + 1 : (Run - 1) * Stride + taps;

    // The tap that joins a run's input m to its output n; they are not joined if it is outside [0, taps).
    static __device__ constexpr int tap(int m, int n) {
        return Backward ? n + lead - (m - behind) * Stride : m - n * Stride;
    }
    static __device__ constexpr int window(int run, int m, int n) { return run * Run + (Backward ? m - behind : n); }
    static __device__ constexpr int last_input(int n) {
        return Backward ? behind + (n + lead) / Stride : n * Stride + taps - 1;
    }
    static __device__ constexpr bool in_window(int tap) { return tap >= Reach && tap < Reach + Window; }
};

// The weights of the first windows, then those shared by all windows up to `last_plain`, then those of the last.
template <class A, class Accumulator>
struct Weights {
    Accumulator at[A::kinds][A::taps];
    int last_plain;

    __device__ __forceinline__ const Accumulator* of(int window) const {
        constexpr int edge = A::kinds / 2;
        return at[edge ? min(max(window, 0), edge) + min(max(window - last_plain, 0), edge) : 0];
    }
};

// The sums of one run, for N independent lanes. Feed it each input in order.
template <class A, class Accumulator, int N>
struct Filter {
    const Weights<A, Accumulator>& weights;
    int run;
    Accumulator sums[A::outputs][N] = {};

    // Adds input m, and calls finish(n, sums) for each output that is now whole.
    template <class Finish>
    __device__ __forceinline__ void feed(int m, const Accumulator* input, Finish finish) {
#pragma unroll
        for (int n = 0; n < A::outputs; n++) {
            const int tap = A::tap(m, n);
            if (tap >= 0 && tap < A::taps) {
                const Accumulator weight = weights.of(A::window(run, m, n))[tap];
                if (A::in_window(tap) || weight != 0) {  // A NaN just outside a window must not enter it.
#pragma unroll
                    for (int i = 0; i < N; i++) sums[n][i] += weight * input[i];
                }
            }
            if (m == A::last_input(n)) finish(n, sums[n]);
        }
    }
};

// Calls use(m, fetch(m)) for each m below Count, with the fetches running `Ahead` steps early to hide their latency.
template <int Count, int Ahead, class Fetch, class Use>
__device__ __forceinline__ void pipeline(Fetch fetch, Use use) {
    decltype(fetch(0)) fetched[Count];
#pragma unroll
    for (int m = -Ahead; m < Count; m++) {
        if (m + Ahead < Count) fetched[m + Ahead] = fetch(m + Ahead);
        if (m >= 0) use(m, fetched[m]);
    }
}
