// A range of global memory, mirrored in shared memory.
//
// Rows of an odd length allow only narrow accesses, and a multiprocessor makes too few of those in a second to keep
// up with the memory. Whole rows are one range, though, which can move as aligned vectors and a few single elements.
#pragma once
#include "elements.cuh"

// Starts to copy one vector. From sm_80 that needs no registers and does not wait, so many are in flight at once.
__device__ __forceinline__ void request_vector(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
    const unsigned address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
#else
    store_shared<1>(static_cast<uint4*>(to), *static_cast<const uint4*>(from));
#endif
}

// The same for one word at any alignment. Unless it is `wanted`, it stores 0 and reads nothing.
__device__ __forceinline__ void request_word(float* to, const float* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
    const unsigned address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(4 * wanted) : "memory");
#else
    *to = wanted ? *from : 0;
#endif
}

// Commits the copies that this thread has requested as one group.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the last `Pending`. Other threads see the data after a barrier.
template <int Pending = 0>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// The elements by which an address misses a vector's alignment.
template <class T>
__device__ __forceinline__ int misalignment(const T* address) {
    return reinterpret_cast<size_t>(address) % 16 / sizeof(T);
}

template <int N>
struct Width {
    static constexpr int value = N;
};

// A copy into shared memory, between addresses that are aligned. The whole block sends it.
template <class T>
struct alignas(16) Request {
    const char* from;
    unsigned bytes;
    unsigned offset;  // in bytes, of where it goes

    __device__ __forceinline__ void send(void* memory) const {
        char* const to = static_cast<char*>(memory) + offset;
        unsigned i = 16 * threadIdx.x;
#pragma unroll 1
        for (; i + 16 <= bytes; i += 16 * blockDim.x) request_vector(to + i, from + i);
#pragma unroll 1
        for (; i < bytes; i += sizeof(T)) *reinterpret_cast<T*>(to + i) = *reinterpret_cast<const T*>(from + i);
    }
};

template <class T>
struct Staging {
    static constexpr int width = 16 / sizeof(T);
    T* shared;
    T* global;  // aligned, and at the same place in the range as `shared`
    int begin, end;

    // Mirrors elements [from, to) after `origin`, which need not itself be in an array. `memory` has room for `to`
    // elements and two vectors more.
    __device__ __forceinline__ Staging(void* memory, const T* origin, int from, int to)
        : shared(static_cast<T*>(memory)), global(const_cast<T*>(origin) - misalignment(origin)),
          begin(misalignment(origin) + from), end(misalignment(origin) + to) {}
    __device__ __forceinline__ Staging(void* memory, const T* start, const T* stop)
        : Staging(memory, start, 0, stop - start) {}

    __device__ __forceinline__ T* mirror(const T* address) const { return shared + int(address - global); }

    // Takes in the vectors at both ends of the range whole, unless that would pass `limit`, the end of the array.
    __device__ __forceinline__ Request<T> request(const T* limit) const {
        const int first = begin & -width, rounded = (end + width - 1) & -width;
        const int count = begin >= end ? 0 : (global + rounded <= limit ? rounded : end) - first;
        constexpr unsigned size = sizeof(T);
        return {reinterpret_cast<const char*>(global + first), count * size, first * size};
    }

    // The whole block calls the rest.
    __device__ __forceinline__ void fill() const {
        request(global + end).send(shared), commit_copies(), wait_for_copies();
    }

    // Covers the range with calls of access(i, Width<N>), each for N aligned elements from global + i.
    template <class Access>
    __device__ __forceinline__ void cover(Access access) const {
        const int first = (begin + width - 1) & -width, last = max(end & -width, first);  // of the whole vectors
        for (int i = first + threadIdx.x * width; i < last; i += blockDim.x * width) access(i, Width<width>());
        const int t = threadIdx.x, i = t < width ? begin + t : last + t - width;
        if (t < 2 * width && i < (t < width ? min(first, end) : end)) access(i, Width<1>());
    }
    __device__ __forceinline__ void flush() const {
        cover([&](int i, auto n) { store<decltype(n)::value>(global + i, load<decltype(n)::value>(shared + i)); });
    }
};
