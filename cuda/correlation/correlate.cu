// Correlation at fixed shifts, and its gradients.
//
// A block holds a `Part` of each pixel's window in shared memory: some whole rows of it, or a piece of one row. Either
// is a range of the result's channels.
#include "shared.cuh"
#include "tiles.cuh"
#include "windows.cuh"

constexpr int kWindowRows = 2 * RADIUS_Y + 1, kWindowColumns = 2 * RADIUS_X + 1, kShifts = kWindowRows * kWindowColumns;

struct Parts {
    int rows, columns, count;
    Divisor across;
    int pitch;  // between pixels in shared memory
};

struct Part {
    int top, left, rows, columns;

    __device__ __forceinline__ Part(const Parts& parts, int number) {
        left = divmod_in_place(number, parts.across) * parts.columns, top = number * parts.rows;
        rows = min(parts.rows, kWindowRows - top), columns = min(parts.columns, kWindowColumns - left);
    }
    __device__ __forceinline__ int first_shift() const { return top * kWindowColumns + left; }
    __device__ __forceinline__ int shifts() const { return rows * columns; }
};

// The pixels of a map that this warp's windows fall on, when its pixels are `stride` apart in that map.
__device__ __forceinline__ Lattice lattice_of(const Block& block, const Maps& maps, int first, int stride_y, int stride_x) {
    const Pixel corner = block.in_tile(0);
    const int y = min(corner.y, block.tiling.rows) * stride_y % DILATION_Y;
    const int x = min(corner.x, block.tiling.columns) * stride_x % DILATION_X;
    return {first + y * maps.columns + x, DILATION_Y * maps.columns, DILATION_X,
            (maps.rows - y + DILATION_Y - 1) / DILATION_Y, (maps.columns - x + DILATION_X - 1) / DILATION_X};
}

__device__ __forceinline__ Windows windows_of(const Block& block, const Part& part, int pitch, int stride_y, int stride_x) {
    Windows windows{part.rows, part.columns};
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const Pixel pixel = block.own(r);
        windows.top[r] = pixel.is_real ? pixel.y * stride_y / DILATION_Y - RADIUS_Y + part.top : kFar;
        windows.left[r] = pixel.is_real ? pixel.x * stride_x / DILATION_X - RADIUS_X + part.left : 0;
        windows.start[r] = pixel.slot * pitch;
    }
    return windows;
}

#if !BACKWARD
// A block computes one part.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
correlate(const uint4* __restrict__ packed, T* __restrict__ out, Accumulator scale, const Maps maps, const Parts parts,
          const __grid_constant__ Tiling tiling) {
    const Block block(tiling);
    const Part part(parts, block.part);
    T* const products = shared_array<T>(0);
    for (int i = threadIdx.x; i < kSlots * parts.pitch / kVector; i += kThreads) store_shared<1>(shared_memory + i, uint4{});
    __syncthreads();

    unsigned own[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const Pixel pixel = block.own(r);
        own[r] = pixel.is_real ? (pixel.y * STRIDE_Y * maps.columns + pixel.x * STRIDE_X) * kVectorsInChunk : 0;
    }
    multiply_windows<kTileRows, STEPS>(packed + maps.start(block.image), maps, own,
                                       lattice_of(block, maps, maps.pixels(), STRIDE_Y, STRIDE_X),
                                       windows_of(block, part, parts.pitch, STRIDE_Y, STRIDE_X),
                                       [&](int place, Accumulator product) { products[place] = T(scale * product); });
    __syncthreads();
    block.write(out, kShifts, part.first_shift(), part.shifts(),
                [&](int slot, int k) { return products[slot * parts.pitch + k]; });
}
#else
// A block computes a slice of the channels of da or of db, over all the parts. Either may be null.
//
// Both gather. A pixel of b is in the windows of the pixels of a that its own window has, at the opposite shifts. With a
// stride, the pixels of a that it skips have weights of 0.
extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
correlate_backward(const T* __restrict__ dy, const uint4* __restrict__ packed, T* __restrict__ da, T* __restrict__ db,
                   Accumulator scale, const Maps maps, const Parts parts, int slices,
                   const __grid_constant__ Tiling tiling) {
    using Sums = FeatureSums<LOADS, sizeof(T) == 4>;
    const Block block(tiling);
    const bool is_b = !da || block.part >= slices;
    const int slice = block.part >= slices ? block.part - slices : block.part;
    const Lattice lattice = lattice_of(block, maps, is_b ? 0 : maps.pixels(), 1, 1);
    T* const values = shared_array<T>(0);

    const int out_rows = (maps.rows + STRIDE_Y - 1) / STRIDE_Y, out_columns = (maps.columns + STRIDE_X - 1) / STRIDE_X;
    const size_t out_pixels = out_rows * out_columns;
    dy += block.image * out_pixels * kShifts;
    Sums sums(packed + maps.start(block.image), maps, slice);
#pragma unroll 1
    for (int number = 0; number < parts.count; number++) {
        const Part part(parts, number);
        block.share_out([&](Pixel pixel, int first, int step) {
            const auto gradient_at = [&](int k) {
                const unsigned shift = part.first_shift() + k;
                const unsigned y = pixel.y + (is_b ? (int(shift / kWindowColumns) - RADIUS_Y) * DILATION_Y : 0);
                const unsigned x = pixel.x + (is_b ? (int(shift % kWindowColumns) - RADIUS_X) * DILATION_X : 0);
                const bool has_one = y < maps.rows && x < maps.columns && y % STRIDE_Y == 0 && x % STRIDE_X == 0;
                const size_t channel = is_b ? kShifts - 1 - shift : shift, at = y / STRIDE_Y * out_columns + x / STRIDE_X;
                return load_input<1>(dy + (PLANAR ? channel * out_pixels + at : at * kShifts + channel),
                                     has_one && k < part.shifts());
            };
            constexpr int kInFlight = PLANAR ? 14 : 11;
#pragma unroll 1
            for (int k = first; k < part.shifts(); k += kInFlight * step) {
                Bits<T, 1> loaded[kInFlight];
#pragma unroll
                for (int i = 0; i < kInFlight; i++) loaded[i] = gradient_at(k + i * step);
#pragma unroll
                for (int i = 0; i < kInFlight; i++)
                    if (k + i * step < part.shifts()) store<1>(values + pixel.slot * parts.pitch + k + i * step, loaded[i]);
            }
        });
        __syncthreads();
        sums.template add_windows<kTileRows>(lattice, windows_of(block, part, parts.pitch, 1, 1), values);
        __syncthreads();
    }

    sums.store(values, {block.own(0).slot * parts.pitch, block.own(1).slot * parts.pitch}, scale);
    __syncthreads();
    const int first_channel = slice * Sums::kSlice;
    block.write(is_b ? db : da, maps.channels, first_channel, min(Sums::kSlice, maps.channels - first_channel),
                [&](int slot, int k) { return values[slot * parts.pitch + k]; });
}
#endif
