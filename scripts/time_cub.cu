// CUB's ways to sort each row of a float32 matrix, stably and with its indices. See time_cub.py.
//
// Each function follows CUB's convention: with no scratch space it only sets `*bytes`. It returns a CUDA error code.
#include <cub/cub.cuh>
#if __has_include(<cub/device/device_topk.cuh>)
#include <cub/device/device_topk.cuh>
#include <cuda/std/execution>
#define HAS_TOP_K
#endif

struct Problem {
    const float* keys;
    const int* positions;  // 0 to width - 1, for each row
    const int* starts;     // of the rows, and the end of the last
    float* values;
    int* indices;
    int rows, width, k;
};

extern "C" int segmented_sort(void* scratch, size_t* bytes, const Problem* p) {
    if (p->rows == 1) return cudaErrorNotSupported;  // One block would sort it all, which takes seconds.
    return cub::DeviceSegmentedSort::StableSortPairs(scratch, *bytes, p->keys, p->values, p->positions, p->indices,
                                                     p->rows * p->width, p->rows, p->starts, p->starts + 1);
}

extern "C" int segmented_radix_sort(void* scratch, size_t* bytes, const Problem* p) {
    if (p->rows == 1) return cudaErrorNotSupported;
    return cub::DeviceSegmentedRadixSort::SortPairs(scratch, *bytes, p->keys, p->values, p->positions, p->indices,
                                                    p->rows * p->width, p->rows, p->starts, p->starts + 1);
}

extern "C" int radix_sort_of_each_row(void* scratch, size_t* bytes, const Problem* p) {
    if (p->rows > 256) return cudaErrorNotSupported;  // The launches would take far longer than the others' sorts.
    int status = cudaSuccess;
    for (int at = 0; at < p->rows * p->width && !status; at += p->width)
        status = cub::DeviceRadixSort::SortPairs(scratch, *bytes, p->keys + at, p->values + at, p->positions,
                                                 p->indices + at, p->width);
    return status;
}

// A block owns a row, which must fill its threads' registers exactly.
template <int Threads, int Items>
__global__ void __launch_bounds__(Threads) sort_in_block(const Problem p) {
    using Load = cub::BlockLoad<float, Threads, Items, cub::BLOCK_LOAD_VECTORIZE>;
    using Sort = cub::BlockRadixSort<float, Threads, Items, int, 5>;
    __shared__ typename Sort::TempStorage storage;
    const int start = blockIdx.x * p.width;
    float keys[Items];
    int positions[Items];
    Load().Load(p.keys + start, keys);
    for (int i = 0; i < Items; i++) positions[i] = threadIdx.x * Items + i;
    Sort(storage).SortBlockedToStriped(keys, positions);
    cub::StoreDirectStriped<Threads>(threadIdx.x, p.values + start, keys);
    cub::StoreDirectStriped<Threads>(threadIdx.x, p.indices + start, positions);
}

extern "C" int block_radix_sort(void* scratch, size_t* bytes, const Problem* p) {
    if (p->width != 32 * 8 && p->width != 256 * 16) return cudaErrorNotSupported;
    if (scratch && p->width == 32 * 8) sort_in_block<32, 8><<<p->rows, 32>>>(*p);
    if (scratch && p->width == 256 * 16) sort_in_block<256, 16><<<p->rows, 256>>>(*p);
    return cudaGetLastError();
}

// The k least of one row, in no order. CUB has had this since release 3.2.
extern "C" int unsorted_top_k(void* scratch, size_t* bytes, const Problem* p) {
#ifdef HAS_TOP_K
    namespace execution = cuda::execution;
    const auto wanted = execution::require(execution::determinism::not_guaranteed, execution::output_ordering::unsorted);
    if (p->rows == 1 && p->k < p->width)
        return cub::DeviceTopK::MinPairs(scratch, *bytes, p->keys, p->values, p->positions, p->indices, p->width, p->k,
                                         cuda::std::execution::env{wanted});
#endif
    return cudaErrorNotSupported;
}
