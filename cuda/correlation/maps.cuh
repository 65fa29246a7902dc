// Feature maps, packed for tensor cores.
//
// Channels are padded with zeros and cut into chunks of 64 bytes. Each chunk of an image is a plane that holds the
// pixels of a, then those of b, and then those of b's coarser levels. So eight neighbours' chunks are 512 adjacent
// bytes, which a warp loads at once, and a block's work on one chunk fits in L1.
#pragma once
#include "elements.cuh"

using T = ELEMENT;
using Accumulator = AccumulatorOf<T>;

constexpr int kVector = 16 / sizeof(T);  // channels
constexpr int kVectorsInChunk = 4, kChunk = kVectorsInChunk * kVector;

struct Maps {
    int rows, columns, channels, chunks;
    unsigned plane;  // vectors in one chunk of one image

    __device__ __forceinline__ int pixels() const { return rows * columns; }
    __device__ __forceinline__ size_t start(unsigned image) const { return size_t(image) * chunks * plane; }
};
