// Picks the elements that indices point to along one axis. A thread owns one element of the result.
//
// The input is (outer, width, inner), and the indices and the result are (outer, picks, inner).
#include "index.cuh"

extern "C" __global__ void gather(const RAW* __restrict__ x, const GIVEN_INDEX* __restrict__ indices,
                                  RAW* __restrict__ picked, Index count, Index width, Divisor picks, Divisor inner) {
    const Index n = thread_index();
    if (n >= count) return;
    Index outer = n;
    const Index within = divmod_in_place(outer, inner);
    divmod_in_place(outer, picks);
    // The gradient skips an index that is out of range, so its transpose gives 0 there.
    const long long index = indices[n];
    picked[n] = index >= 0 && index < (long long)width ? x[(outer * width + index) * inner.value + within] : 0;
}
