// The taps of one tile along one axis, which the tile's block works out into shared memory.
#pragma once
#include "divide.cuh"
#include "shared.cuh"
#include "taps.cuh"

// How one axis of the result is cut into tiles, and where a tile's table starts in shared memory.
struct Cut {
    Axis axis;
    Divisor tiles;
    int extent;
    unsigned spans, weights;
};

struct Table {
    Span results;
    Span* spans;    // the sources of each result
    Real* weights;  // That of tap k of result j is at k * results.count + j, so neighbouring results use other banks.

    // `tile` is a block's number, from which this takes the fastest coordinate.
    __device__ __forceinline__ Table(const Cut& cut, unsigned& tile)
        : spans(shared_array<Span>(cut.spans)), weights(shared_array<Real>(cut.weights)) {
        results.first = divmod_in_place(tile, cut.tiles) * cut.extent;
        results.count = min(cut.extent, cut.axis.results() - results.first);
    }

    __device__ __forceinline__ Span sources() const {
        return {spans[0].first, spans[results.count - 1].end() - spans[0].first};
    }
    __device__ __forceinline__ Real& weight(int j, int k) const { return weights[k * results.count + j]; }

    // The whole block calls this and then `find_weights`. Each thread gives its own number, in any order of them.
    __device__ __forceinline__ void find_spans(const Axis& axis, int thread) const {
#pragma unroll 1
        for (int j = thread; j < results.count; j += blockDim.x) spans[j] = axis.sources_of(results.first + j);
    }

    // A thread owns an output of the forward pass, and so reads only the span that it wrote. In the gradient an
    // output's weights belong to several results, so a barrier must come first.
    __device__ __forceinline__ void find_weights(const Axis& axis, int thread) const {
        const Span outputs = BACKWARD ? sources() : results;
#pragma unroll 1
        for (int d = outputs.first + thread; d < outputs.end(); d += blockDim.x) {
            axis.for_each_input(d, [&](int i, Real value) {
                const int j = (BACKWARD ? i : d) - results.first;
                if (!BACKWARD || unsigned(j) < unsigned(results.count))
                    weight(j, (BACKWARD ? d : i) - spans[j].first) = value;
            });
        }
    }
};
