// Copies an array into one of another floating type, or blends it into that. A thread owns WIDTH adjacent elements.
//
// Without CONVERTS, FROM and TO are the same unsigned integer, and the bits are moved as they are.
#include "blend.cuh"
#include "index.cuh"

using From = FROM;
using To = TO;

extern "C" __global__ void copy(const From* __restrict__ from, To* __restrict__ to, Blend<To> blend, Index count) {
    const Index first = thread_index() * WIDTH;
    if (first >= count) return;
#if CONVERTS
    AccumulatorOf<From> given[WIDTH];
    AccumulatorOf<To> converted[WIDTH];
    widen<From, WIDTH>(load<WIDTH>(from + first), given);
    for (int i = 0; i < WIDTH; i++) converted[i] = given[i];
    blend.write<WIDTH>(to + first, converted);
#else
    store<WIDTH>(to + first, load<WIDTH>(from + first));
#endif
}
