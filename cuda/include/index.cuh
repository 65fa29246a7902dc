// The types that kernels count in. They have 32 bits, which is faster, unless the plan sets WIDE_INDEX.
#pragma once
#include "divide.cuh"

#ifndef WIDE_INDEX
#error "index.cuh needs the macro WIDE_INDEX"
#elif WIDE_INDEX
using Index = unsigned long long;
using Offset = long long;
#else
using Index = unsigned;
using Offset = int;
#endif

// This thread's number in a 1-D grid of 1-D blocks.
__device__ __forceinline__ Index thread_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
