// The source and the result of a resize, which are (images, planes, rows, columns, channels).
//
// Finding addresses and weights costs more than the sums do, so a thread shares that work among several values. They
// are PIECE adjacent channels, which move in one access, or else they are the same element of COPIES images.
#pragma once
#include "blend.cuh"
#include "index.cuh"
#include "taps.cuh"

// The distances between neighbours in an array. They are in bytes, so that an address is a plain sum.
struct Pitches {
    Index row, plane, image;
};

struct Arrays {
    Pitches source, result;
    Index images;
    unsigned channels;

    // A group is COPIES images. If that does not divide their number, the last group overlaps the one before it, and
    // writes the same values again. Every sum spells out its `fma`s, so that all the copies round alike.
    __device__ __forceinline__ Index first_image(Index group) const { return min(group * COPIES, images - COPIES); }
};

template <class Element, class Bytes>
__device__ __forceinline__ Element* after(Element* from, Bytes bytes) {
    return (Element*)((const char*)from + bytes);
}
