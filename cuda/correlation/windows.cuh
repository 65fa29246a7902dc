// Each of a warp's 16 pixels has a window in the other map. Neighbours' windows mostly overlap, so the warp multiplies
// all 16 with every pixel of the box around their windows, and keeps the products that are wanted.
//
// Operands come straight from L1, where the block's warps share them, so the loops need no barriers.
#pragma once
#include <math.h>

#include "maps.cuh"
#include "products.cuh"

constexpr int kFar = 1 << 30;  // No window this far away touches a map.

// The pixels of a plane that windows are made of: a level, or with dilation every so many pixels of one.
struct Lattice {
    int first, row_step, column_step, rows, columns;
};

// Those of this lane's two pixels. Each has a value for each of its pixels, row by row, from `start` of some array.
struct Windows {
    int rows, columns;
    int top[2], left[2], start[2];
};

// A rectangle of a lattice, whose pixels are numbered row by row, and the windows that it serves. These few lines run
// for every product, so all that can be is worked out beforehand.
struct Box {
    Lattice lattice;  // from the box's corner
    int count;
    unsigned reciprocal;  // of the columns, in 31 bits. A box is small, so dividing by it is exact.
    int window_columns, top[2], left[2], origin[2];
    int window_rows[2];  // down to the box's last, and 0 for a window that it does not serve

    __device__ __forceinline__ int row_of(int n) const { return __umulhi(2 * n, reciprocal); }

    // The first vector of pixel n in a plane. Beyond `count`, it is the last pixel's.
    __device__ __forceinline__ int vector_of(int n) const {
        n = min(n, count - 1);
        const int row = row_of(n);
        return (lattice.first + row * lattice.row_step + (n - row * lattice.columns) * lattice.column_step) *
               kVectorsInChunk;
    }

    // Returns whether window r has pixel n, and if so sets its place.
    __device__ __forceinline__ bool find(int r, int n, int& place) const {
        const int row = row_of(n), column = n - row * lattice.columns;
        place = origin[r] + (row * window_columns + column);
        return (unsigned(row - top[r]) < window_rows[r]) & (unsigned(column - left[r]) < window_columns);
    }
};

// nvcc would branch round a plain store, and work out the address of shared memory again in every branch.
template <class Element>
__device__ __forceinline__ void store_shared_if(bool wanted, Element* to, Element value) {
#ifdef __CUDA_ARCH__
    const unsigned address = __cvta_generic_to_shared(to);
    if constexpr (sizeof value == 4)
        asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.shared.b32 [%0], %1;}" ::"r"(address),
                     "r"(reinterpret<unsigned>(value)), "r"(int(wanted)));
    else if constexpr (sizeof value == 2)
        asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.shared.b16 [%0], %1;}" ::"r"(address),
                     "h"(reinterpret<unsigned short>(value)), "r"(int(wanted)));
    else
#endif
        if (wanted) *to = value;
}

template <class Pick>
__device__ __forceinline__ int over_groups(int value, Pick pick) {
#pragma unroll
    for (int flip = 4; flip < 32; flip *= 2) value = pick(value, __shfl_xor_sync(~0u, value, flip));
    return value;
}

// Calls visit(box) until every window that touches the lattice has been served. At the edge of a moving thing
// the windows are far apart, and then each cluster gets a box of its own.
template <int TileRows, class Visit>
__device__ __forceinline__ void for_each_box(const Windows& windows, const Lattice& lattice, Visit visit) {
    const auto least = [](int a, int b) { return min(a, b); };
    const auto most = [](int a, int b) { return max(a, b); };
    const int near_y = TileRows - 1 + windows.rows / 2, near_x = 16 / TileRows - 1 + windows.columns / 2;
    bool waiting[2];
#pragma unroll
    for (int r = 0; r < 2; r++)
        waiting[r] = max(windows.top[r], 0) < min(windows.top[r] + windows.rows, lattice.rows) &&
                     max(windows.left[r], 0) < min(windows.left[r] + windows.columns, lattice.columns);
#pragma unroll 1
    while (const unsigned lanes = __ballot_sync(~0u, waiting[0] || waiting[1])) {
        const int leader_y = __shfl_sync(~0u, waiting[0] ? windows.top[0] : windows.top[1], __ffs(lanes) - 1);
        const int leader_x = __shfl_sync(~0u, waiting[0] ? windows.left[0] : windows.left[1], __ffs(lanes) - 1);
        bool is_served[2];
        int top = kFar, left = kFar, bottom = -kFar, right = -kFar;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int y = windows.top[r], x = windows.left[r];
            is_served[r] = waiting[r] && abs(y - leader_y) <= near_y && abs(x - leader_x) <= near_x;
            if (!is_served[r]) continue;
            waiting[r] = false;
            top = min(top, y), left = min(left, x), bottom = max(bottom, y), right = max(right, x);
        }
        top = max(over_groups(top, least), 0), left = max(over_groups(left, least), 0);
        const int rows = min(over_groups(bottom, most) + windows.rows, lattice.rows) - top;
        const int columns = min(over_groups(right, most) + windows.columns, lattice.columns) - left;
        const int first = lattice.first + top * lattice.row_step + left * lattice.column_step;
        Box box{{first, lattice.row_step, lattice.column_step, rows, columns}, rows * columns, (1u << 31) / columns + 1,
                windows.columns};
#pragma unroll
        for (int r = 0; r < 2; r++) {
            box.top[r] = is_served[r] ? windows.top[r] - top : 0;
            box.left[r] = is_served[r] ? windows.left[r] - left : 0;
            box.window_rows[r] = is_served[r] ? min(windows.rows, rows - box.top[r]) : 0;
            box.origin[r] = windows.start[r] - box.top[r] * windows.columns - box.left[r];
        }
        visit(box);
    }
}

template <int Count>
__device__ __forceinline__ bool has_nan(const Accumulator (&sums)[Count][4]) {
    bool found = false;
#pragma unroll
    for (int n = 0; n < 4 * Count; n++) found |= isnan(sums[n / 4][n % 4]);
    return found;
}

// Multiplies with 8 * Steps pixels of a box, from `first`. Each step has a load in flight.
// Returns whether a sum is NaN.
template <int Steps, class Product>
__device__ __forceinline__ bool multiply_run(const uint4* chunk, const Maps& maps, const int (&own)[2], const Box& box,
                                             int first, Accumulator scale, Product* products) {
    using Terms = Values<T, kVector>;
    int others[Steps];
#pragma unroll
    for (int s = 0; s < Steps; s++) others[s] = box.vector_of(first + 8 * s + lane_group());
    Accumulator sums[Steps][4] = {};
    chunk += lane_member();
    const auto terms_at = [&](int vector) { return reinterpret<Terms>(__ldg(advance(chunk, 1, vector))); };
    constexpr int kTogether = Steps % 3 == 0 ? 3 : Steps % 2 == 0 ? 2 : 1;

    // Each register is loaded with the next chunk as soon as it is free, so that the products hide the wait.
    Terms upper = {}, lower = {}, right[Steps] = {};
    if (maps.chunks) {
        upper = terms_at(own[0]), lower = terms_at(own[1]);
#pragma unroll
        for (int s = 0; s < Steps; s++) right[s] = terms_at(others[s]);
    }
    const auto multiply_chunk = [&](bool has_next) {
        const LeftRows<T, kVector> left(upper, lower);
        chunk += maps.plane;
        if (has_next) upper = terms_at(own[0]), lower = terms_at(own[1]);
#pragma unroll
        for (int s = 0; s < Steps; s += kTogether) {
            left.template multiply_add<kTogether>(sums + s, right + s);
#pragma unroll
            for (int i = s; i < s + kTogether; i++)
                if (has_next) right[i] = terms_at(others[i]);
        }
    };
#pragma unroll 1
    for (int c = 1; c < maps.chunks; c++) multiply_chunk(true);
    multiply_chunk(false);

#pragma unroll
    for (int s = 0; s < Steps; s++)
#pragma unroll
        for (int n = 0; n < 4; n++) {
            int place;
            const bool is_wanted = box.find(n / 2, first + 8 * s + 2 * lane_member() + n % 2, place);
            store_shared_if(is_wanted, products + place, Product(scale * sums[s][n]));
        }
    return has_nan(sums);
}

// The same products one at a time, for all the pixels of a box.
template <class Product>
__device__ __forceinline__ void multiply_plainly(const uint4* image, const Maps& maps, const int (&own)[2],
                                                 const Box& box, Accumulator scale, Product* products) {
#pragma unroll
    for (int r = 0; r < 2; r++)
#pragma unroll 1
        for (int n = lane_member(); n < box.count; n += 4) {
            int place;
            if (!box.find(r, n, place)) continue;
            const auto left = reinterpret_cast<const T*>(image + own[r]);
            const auto right = reinterpret_cast<const T*>(image + box.vector_of(n));
            Accumulator sum = 0;
#pragma unroll 1
            for (int c = 0; c < maps.channels; c++) {
                const size_t at = size_t(c / kChunk) * maps.plane * kVector + c % kChunk;
                sum += Accumulator(left[at]) * Accumulator(right[at]);
            }
            products[place] = Product(scale * sum);
        }
}

// Stores the product for each pixel of each window that is on the lattice, in shared memory. `own` are the first
// vectors of this lane's two pixels in the planes of `image`.
template <int TileRows, int Steps, class Product>
__device__ __forceinline__ void multiply_windows(const uint4* image, const Maps& maps, const int (&own)[2],
                                                 const Lattice& lattice, const Windows& windows, Accumulator scale,
                                                 Product* products) {
    bool found_nan = false;
    for_each_box<TileRows>(windows, lattice, [&](const Box& box) {
        int first = 0;
#pragma unroll 1
        for (; first + 8 * (Steps / 2) < box.count; first += 8 * Steps)
            found_nan |= multiply_run<Steps>(image, maps, own, box, first, scale, products);
        if (first < box.count) found_nan |= multiply_run<Steps / 2>(image, maps, own, box, first, scale, products);
    });
    // Splitting an infinite float32 in two gives NaN, where the true product may be infinite.
    if (sizeof(T) == 4 && __any_sync(~0u, found_nan)) {
        __syncwarp();
        for_each_box<TileRows>(windows, lattice,
                               [&](const Box& box) { multiply_plainly(image, maps, own, box, scale, products); });
    }
}

// How `FeatureSums` adds its terms: all in one matrix product, or one at a time and only those that are wanted.
struct Together {};
struct OneByOne {};

// The gradients' product: for a warp's 16 pixels, weighted sums of other pixels' features, over a slice of the
// channels. Here the terms are pixels, so each channel of a loaded vector goes to a product of its own.
template <int Loads, bool SplitsWeights>
struct FeatureSums {
    static constexpr int kSlice = Loads * 8 * kVector;  // channels
    const uint4* from[Loads];
    Accumulator sums[Loads][kVector][4] = {};

    __device__ __forceinline__ FeatureSums(const uint4* image, const Maps& maps, int slice) {
#pragma unroll
        for (int i = 0; i < Loads; i++) {
            const int chunk = min(2 * (slice * Loads + i) + lane_group() / kVectorsInChunk, maps.chunks - 1);
            from[i] = image + size_t(chunk) * maps.plane + lane_group() % kVectorsInChunk;
        }
    }

    // Calls add_terms(how), which adds every term. The whole block calls this, and it ends with a barrier.
    //
    // In a matrix product a pixel outside a window has a weight of 0, and if its feature is not finite, that still
    // gives NaN. So the rare block that finds one starts again, and leaves those pixels out.
    template <class AddTerms>
    __device__ __forceinline__ void add_all(AddTerms add_terms) {
        add_terms(Together());
        bool found_nan = false;
#pragma unroll
        for (int i = 0; i < Loads; i++) found_nan |= has_nan(sums[i]);
        if (!__syncthreads_or(found_nan)) return;
#pragma unroll
        for (int n = 0; n < Loads * kVector * 4; n++) sums[n / 4 / kVector][n / 4 % kVector][n % 4] = 0;
        add_terms(OneByOne());
        __syncthreads();
    }

    // Adds eight pixels, two from each member. weights[r] are those of this lane's two, for its own pixel r. A weight
    // is 0 where the same place of `is_wanted` is false.
    __device__ __forceinline__ void add(Together, const int (&vectors)[2], const Values<Accumulator, 2> (&weights)[2],
                                        const bool (&is_wanted)[2][2]) {
        uint4 loaded[Loads][2];
#pragma unroll
        for (int n = 0; n < 2 * Loads; n++) loaded[n / 2][n % 2] = __ldg(advance(from[n / 2], 1, vectors[n % 2]));
        const LeftRows<Accumulator, 2, SplitsWeights, sizeof(T) == 4> left(weights[0], weights[1]);
#pragma unroll
        for (int i = 0; i < Loads; i++) {
            Accumulator features[2][kVector];
            widen<T, kVector>(loaded[i][0], features[0]), widen<T, kVector>(loaded[i][1], features[1]);
            Values<Accumulator, 2> right[kVector];
#pragma unroll
            for (int c = 0; c < kVector; c++) right[c] = {features[0][c], features[1][c]};
            left.template multiply_add<kVector>(sums[i], right);
        }
    }

    __device__ __forceinline__ void add(OneByOne, const int (&vectors)[2], const Values<Accumulator, 2> (&weights)[2],
                                        const bool (&is_wanted)[2][2]) {
#pragma unroll 1
        for (int term = 0; term < 8; term++) {
            const int j = term / 4, member = term % 4;
#pragma unroll
            for (int n = 0; n < 4; n++) {
                // The lanes that hold the two factors of sum n are those of products.cuh.
                const int r = n / 2, left = 4 * lane_group() + member, right = 4 * (2 * lane_member() + n % 2) + member;
                const Accumulator weight = __shfl_sync(~0u, j ? weights[r].at[1] : weights[r].at[0], left);
                const bool counts = __shfl_sync(~0u, int(j ? is_wanted[r][1] : is_wanted[r][0]), left);
#pragma unroll
                for (int i = 0; i < Loads; i++) {
                    const uint4 own = __ldg(advance(from[i], 1, j ? vectors[1] : vectors[0]));
                    const auto features = PlainRows<T, kVector>::of_lane(reinterpret<Values<T, kVector>>(own), right);
#pragma unroll
                    for (int c = 0; c < kVector; c++)
                        if (counts) sums[i][c][n] += weight * Accumulator(features.at[c]);
                }
            }
        }
    }

    // Adds the pixels of the windows, whose weights are in `values`. is_paired(r, vector) may rule out some more, whose
    // weights are 0 there.
    template <int TileRows, class How, class Weight, class IsPaired>
    __device__ __forceinline__ void add_windows(How how, const Lattice& lattice, const Windows& windows,
                                                const Weight* values, IsPaired is_paired) {
        for_each_box<TileRows>(windows, lattice, [&](const Box& box) {
#pragma unroll(sizeof(T) == 2 ? 2 : 1)  // Wider types have no registers to spare.
            for (int first = 0; first < box.count; first += 8) {
                int vectors[2];
                Values<Accumulator, 2> weights[2];
                bool is_wanted[2][2];
#pragma unroll
                for (int j = 0; j < 2; j++) {
                    const int n = first + 4 * j + lane_member();
                    vectors[j] = box.vector_of(n);
#pragma unroll
                    for (int r = 0; r < 2; r++) {
                        int place;
                        const bool is_inside = box.find(r, n, place);
                        weights[r].at[j] = Accumulator(is_inside ? values[place] : Weight());
                        is_wanted[r][j] = is_inside && is_paired(r, vectors[j]);
                    }
                }
                add(how, vectors, weights, is_wanted);
            }
        });
    }

    // Stores the slice of this lane's own pixel r from to[starts[r]].
    template <class Element>
    __device__ __forceinline__ void store(Element* to, const int (&starts)[2], Accumulator scale) const {
#pragma unroll
        for (int i = 0; i < Loads; i++)
#pragma unroll
            for (int c = 0; c < kVector; c++)
#pragma unroll
                for (int n = 0; n < 4; n++)
                    to[starts[n / 2] + (8 * i + 2 * lane_member() + n % 2) * kVector + c] =
                        Element(scale * sums[i][c][n]);
    }
};
