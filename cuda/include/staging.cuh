// A range of global memory, mirrored in shared memory.
//
// Rows of an odd length allow only narrow accesses, and a multiprocessor makes too few of those in a second to keep
// up with the memory. Whole rows are one range, though, which can move as aligned vectors and a few single elements.
#pragma once
#include "elements.cuh"

template <class T>
struct Staging {
    static constexpr int width = 16 / sizeof(T);
    T* shared;
    T* global;  // aligned, and at the same place in the range as `shared`
    int begin, end;

    // `memory` has room for the range and one vector more.
    __device__ __forceinline__ Staging(void* memory, const T* start, const T* stop)
        : shared(static_cast<T*>(memory)), begin(reinterpret_cast<size_t>(start) % 16 / sizeof(T)) {
        global = const_cast<T*>(start) - begin, end = stop - global;
    }

    __device__ __forceinline__ T* mirror(const T* address) const { return shared + int(address - global); }

    // The whole block calls these.
    __device__ __forceinline__ void fill() const {
        for (int i = first() + threadIdx.x * width; i < last(); i += blockDim.x * width)
            copy_to_shared(shared + i, global + i);
        if (const int i = ragged(); i >= 0) shared[i] = global[i];
        await_copies();
    }
    __device__ __forceinline__ void flush() const {
        for (int i = first() + threadIdx.x * width; i < last(); i += blockDim.x * width)
            store<width>(global + i, load<width>(shared + i));
        if (const int i = ragged(); i >= 0) global[i] = shared[i];
    }

private:
    // The whole vectors lie between these.
    __device__ __forceinline__ int first() const { return begin ? width : 0; }
    __device__ __forceinline__ int last() const { return max(end / width * width, first()); }

    // This thread's element outside the whole vectors, or -1.
    __device__ __forceinline__ int ragged() const {
        const int t = threadIdx.x, i = t < width ? t : last() + t - width;
        return t < 2 * width && i >= begin && i < (t < width ? min(first(), end) : end) ? i : -1;
    }

    // From sm_80 a copy needs no registers and does not wait, so all of a thread's are in flight at once.
    static __device__ __forceinline__ void copy_to_shared(T* to, const T* from) {
#if __CUDA_ARCH__ >= 800
        const unsigned address = __cvta_generic_to_shared(to);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
#else
        store_shared<width>(to, load_input<width>(from));
#endif
    }
    static __device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
        asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    }
};
