// Packs a and b as maps.cuh describes, and pools b into coarser levels.
#include "divide.cuh"
#include "maps.cuh"

template <int N>
__device__ __forceinline__ Bits<T, N> load_once(const T* from, bool wanted) {
    return wanted ? __ldcs(reinterpret_cast<const Bits<T, N>*>(from)) : Bits<T, N>{};
}

// A block packs one chunk of THREADS pixels of one map. In NHWC, WIDTH channels can be loaded at once.
// It works backwards and lets its inputs leave L2 first, so that the next kernel finds its first data there.
extern "C" __global__ void __launch_bounds__(THREADS)
pack_maps(const T* __restrict__ a, const T* __restrict__ b, uint4* __restrict__ packed, const Maps maps,
          const Divisor chunks, const Divisor runs) {
    unsigned block = gridDim.x - 1 - blockIdx.x;
    const int chunk = divmod_in_place(block, chunks), is_b = block % 2;
    block /= 2;
    const int first = divmod_in_place(block, runs) * THREADS, image = block;
    const int pixels = maps.pixels(), left = maps.channels - chunk * kChunk;
    const T* from = (is_b ? b : a) + size_t(image) * maps.channels * pixels;
    packed += maps.start(image) + size_t(chunk) * maps.plane + (is_b * pixels + first) * kVectorsInChunk;

#if PLANAR
    __shared__ uint4 tile[THREADS][kVectorsInChunk + 1];
    from += size_t(chunk) * kChunk * pixels + min(first + int(threadIdx.x), pixels - 1);
    Values<Bits<T, 1>, kVector> own[kVectorsInChunk];
#pragma unroll
    for (int c = 0; c < kChunk; c++)
        own[c / kVector].at[c % kVector] = load_once<1>(advance(from, c, pixels), c < left);
#pragma unroll
    for (int v = 0; v < kVectorsInChunk; v++) store_shared<1>(&tile[threadIdx.x][v], reinterpret<uint4>(own[v]));
    __syncthreads();
#endif
#pragma unroll
    for (int i = 0; i < kVectorsInChunk; i++) {
        const int item = i * THREADS + threadIdx.x, pixel = item / kVectorsInChunk, v = item % kVectorsInChunk;
        if (first + pixel >= pixels) break;
#if PLANAR
        packed[item] = tile[pixel][v];
#else
        const T* const channels = from + size_t(first + pixel) * maps.channels + chunk * kChunk;
        Values<Bits<T, WIDTH>, kVector / WIDTH> parts;
#pragma unroll
        for (int c = 0; c < kVector; c += WIDTH)
            parts.at[c / WIDTH] = load_once<WIDTH>(channels + v * kVector + c, v * kVector + c < left);
        packed[item] = reinterpret<uint4>(parts);
#endif
    }
}

// The level that is made, and the one before it. `first` is a level's first pixel in a plane.
struct Pooling {
    Divisor rows, columns;
    int first, finer_first, finer_columns;
};

// A thread owns one vector of the coarser level.
extern "C" __global__ void __launch_bounds__(THREADS)
pool_level(uint4* packed, size_t count, unsigned plane, const Pooling level) {
    size_t rest = size_t(blockIdx.x) * THREADS + threadIdx.x;
    if (rest >= count) return;
    packed += rest % kVectorsInChunk, rest /= kVectorsInChunk;
    const int x = divmod_in_place(rest, level.columns), y = divmod_in_place(rest, level.rows);
    packed += rest * plane;
    Accumulator corners[4][kVector], means[kVector];
#pragma unroll
    for (int n = 0; n < 4; n++) {
        const int pixel = level.finer_first + (2 * y + n / 2) * level.finer_columns + 2 * x + n % 2;
        widen<T, kVector>(packed[pixel * kVectorsInChunk], corners[n]);
    }
#pragma unroll
    for (int c = 0; c < kVector; c++)
        means[c] = ((corners[0][c] + corners[1][c]) + (corners[2][c] + corners[3][c])) / 4;
    packed[(level.first + y * int(level.columns.value) + x) * kVectorsInChunk] = round_to<T, kVector>(means);
}
