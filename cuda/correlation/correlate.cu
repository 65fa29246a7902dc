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
__device__ __forceinline__ Lattice lattice_of(const Block& block, const Maps& maps, int first, int stride_y,
                                              int stride_x) {
    const Pixel corner = block.in_tile(0);
    const int y = min(corner.y, block.tiling.rows) * stride_y % DILATION_Y;
    const int x = min(corner.x, block.tiling.columns) * stride_x % DILATION_X;
    return {first + y * maps.columns + x, DILATION_Y * maps.columns, DILATION_X,
            (maps.rows - y + DILATION_Y - 1) / DILATION_Y, (maps.columns - x + DILATION_X - 1) / DILATION_X};
}

__device__ __forceinline__ Windows windows_of(const Block& block, const Part& part, int pitch, int stride_y,
                                              int stride_x) {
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
    for (int i = threadIdx.x; i < kSlots * parts.pitch / kVector; i += kThreads)
        store_shared<1>(shared_memory + i, uint4{});
    __syncthreads();

    int own[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const Pixel pixel = block.own(r);
        own[r] = pixel.is_real ? (pixel.y * STRIDE_Y * maps.columns + pixel.x * STRIDE_X) * kVectorsInChunk : 0;
    }
    multiply_windows<kTileRows, STEPS>(packed + maps.start(block.image), maps, own,
                                       lattice_of(block, maps, maps.pixels(), STRIDE_Y, STRIDE_X),
                                       windows_of(block, part, parts.pitch, STRIDE_Y, STRIDE_X), scale, products);
    __syncthreads();
    block.write(out, kShifts, part.first_shift(), part.shifts(),
                [&](int slot, int k) { return products[slot * parts.pitch + k]; });
}
#else
// Both gradients gather. A pixel of b is in the windows of the pixels of a that its own window has, at the opposite
// shifts. With a stride, the pixels of a that it skips have weights of 0.
__device__ __forceinline__ void stage_gradients(const Block& block, const Maps& maps, const Part& part, bool is_b,
                                                const T* dy, T* weights, int pitch) {
    constexpr int kRuns = (kWindowColumns + 11) / 12, kRun = (kWindowColumns + kRuns - 1) / kRuns;  // loads in flight
    const int out_columns = (maps.columns + STRIDE_X - 1) / STRIDE_X;
    const int out_pixels = (maps.rows + STRIDE_Y - 1) / STRIDE_Y * out_columns;
    const int channel_stride = PLANAR ? out_pixels : 1, pixel_stride = PLANAR ? 1 : kShifts;
    const int step_y = is_b ? DILATION_Y : 0, step_x = is_b ? DILATION_X : 0, runs = (part.columns + kRun - 1) / kRun;
    dy += size_t(block.image) * out_pixels * kShifts;
    block.share_out([&](Pixel pixel, int first, int step) {
#pragma unroll 2
        for (int run = first; run < part.rows * runs; run += step) {
            // A part with several rows has them whole.
            const int row = part.rows > 1 ? run / kRuns : 0, column = (run - row * kRuns) * kRun;
            const int shift = part.first_shift() + row * kWindowColumns + column;
            const unsigned y = pixel.y + (part.top + row - RADIUS_Y) * step_y;
            const int row_end = y < maps.rows && y % STRIDE_Y == 0 ? maps.columns : 0;
            const T* const from = dy + (long long)(is_b ? kShifts - 1 - shift : shift) * channel_stride +
                                  (long long)(y / STRIDE_Y) * out_columns * pixel_stride;
            Bits<T, 1> loaded[kRun];
#pragma unroll
            for (int i = 0; i < kRun; i++) {
                const unsigned x = pixel.x + (part.left + column + i - RADIUS_X) * step_x;
                const T* const at =
                    advance(advance(from, i, is_b ? -channel_stride : channel_stride), pixel_stride, x / STRIDE_X);
                loaded[i] =
                    load_input<1>(at, x < row_end && x % STRIDE_X == 0 && (kRuns == 1 || column + i < part.columns));
            }
            T* const to = weights + pixel.slot * pitch + row * part.columns + column;
#pragma unroll
            for (int i = 0; i < kRun; i++)
                if (kRuns == 1 || column + i < part.columns) store<1>(to + i, loaded[i]);
        }
    });
}

// A block computes a slice of the channels of da or of db, over all the parts. Either may be null.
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

    Sums sums(packed + maps.start(block.image), maps, slice);
    const auto is_paired = [&](int r, unsigned vector) {  // A pixel of a that the stride skips is in no product.
        const unsigned other = vector / kVectorsInChunk;
        const unsigned y = is_b ? other / maps.columns : block.own(r).y;
        const unsigned x = is_b ? other % maps.columns : block.own(r).x;
        return y % STRIDE_Y == 0 && x % STRIDE_X == 0;
    };
    sums.add_all([&](auto how) {
#pragma unroll 1
        for (int number = 0; number < parts.count; number++) {
            const Part part(parts, number);
            if (number) __syncthreads();
            stage_gradients(block, maps, part, is_b, dy, values, parts.pitch);
            __syncthreads();
            sums.template add_windows<kTileRows>(how, lattice, windows_of(block, part, parts.pitch, 1, 1), values,
                                                 is_paired);
        }
    });

    sums.store(values, {block.own(0).slot * parts.pitch, block.own(1).slot * parts.pitch}, scale);
    __syncthreads();
    const int first_channel = slice * Sums::kSlice;
    block.write(is_b ? db : da, maps.channels, first_channel, min(Sums::kSlice, maps.channels - first_channel),
                [&](int slot, int k) { return values[slot * parts.pitch + k]; });
}
#endif
