// Dynamic shared memory, which a plan divides into arrays with a `SharedLayout`.
#pragma once

extern __shared__ uint4 shared_memory[];

// Returns the array that begins at one of the layout's `starts`, which are multiples of 16 bytes.
template <class Element>
__device__ __forceinline__ Element* shared_array(unsigned start) {
    return reinterpret_cast<Element*>(reinterpret_cast<char*>(shared_memory) + start);
}
