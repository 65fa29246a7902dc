// What a kernel's translation unit needs from scheduler.cpp.
#pragma once
#include <vector_types.h>

#pragma GCC visibility push(hidden)
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace host {

using Word = unsigned long long;
using Kernel = void (*)(const char* packed_arguments);

extern uint4 dynamic_shared[];

// Waits for the lanes in `mask` that have not exited. Returns their words by lane, and sets `mask` to those lanes.
const Word* meet_in_warp(unsigned& mask, Word word);

// Returns which lanes of `mask` gave `word`.
unsigned lanes_with(Word word, const Word* words, unsigned mask);

struct Votes {
    unsigned yes, threads;
};

// Waits for the threads of the block that have not exited, which must all be at the barrier on this `line`.
Votes meet_in_block(int line, bool vote);

// Ends the launch with a message.
[[noreturn]] void fail(const char* fault);

unsigned lane();

}  // namespace host
#pragma GCC visibility pop
