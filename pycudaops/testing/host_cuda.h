// Runs a CUDA kernel's source on one CPU thread, with a fiber for each CUDA thread.
//
// Each warp runs as far as it can before the next one starts, so a missing barrier gives a wrong answer in at least
// one of the two orders. Shared memory must be declared as `extern __shared__ uint4 shared_memory[]`, and votes and
// shuffles must name the whole warp.
#pragma once
#include <cuda_bf16.h>  // NVIDIA's own element and vector types compile as plain C++.
#include <cuda_fp16.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#undef __shared__
#define __shared__ thread_local  // Static at block scope, and still legal after `extern`.
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __grid_constant__
#define __grid_constant__

using std::fmax;
using std::fmin;
using std::max;
using std::min;
using std::pow;
static uint3 threadIdx, blockIdx;
static dim3 blockDim, gridDim;
thread_local uint4 shared_memory[(HOST_SHARED_BYTES + 4096) / sizeof(uint4)];

namespace host {

constexpr size_t kStackBytes = 256 << 10;
constexpr unsigned char kPoison = 0xff;  // NaN in every floating type

enum State { fresh, ready, at_warp, at_block, done };

// `swapcontext` makes a system call, so it only starts a fiber, and later switches are jumps.
struct Fiber {
    ucontext_t start;
    jmp_buf resume;
    State state;
    unsigned word;
};

static const char* fault;
static jmp_buf scheduler;
static Fiber fibers[1024], *running;
static unsigned words[32], votes;  // what the lanes of the running warp last gave each other
static void (*body)(const char*);
static const char* arguments;

static void wait(State state) {
    running->state = state;
    if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

static void exchange(unsigned word) { running->word = word, wait(at_warp); }

static void enter() { body(arguments), wait(done); }

static void resume(unsigned thread) {
    running = fibers + thread, threadIdx = {thread, 0, 0};
    if (running->state > ready || _setjmp(scheduler)) return;
    if (running->state == fresh) setcontext(&running->start);
    _longjmp(running->resume, 1);
}

// Returns once each lane is at a block's barrier, or done.
static void run_warp(unsigned first, bool reverse) {
    const unsigned lanes = min(32u, blockDim.x - first);
    while (!fault) {
        for (unsigned i = 0; i < lanes && !fault; i++) resume(first + (reverse ? lanes - 1 - i : i));
        unsigned waiting = votes = 0;
        for (unsigned i = 0; i < lanes; i++) {
            Fiber& fiber = fibers[first + i];
            if (fiber.state != at_warp) continue;
            waiting++, words[i] = fiber.word, votes |= (fiber.word & 1) << i, fiber.state = ready;
        }
        if (!waiting) return;
        if (waiting < 32 && !fault) fault = "some lanes of a warp skipped a vote or a shuffle";
    }
}

static void run_block(char* stacks, bool reverse) {
    const unsigned threads = blockDim.x, warps = (threads + 31) / 32;
    for (unsigned t = 0; t < threads; t++) {
        Fiber& fiber = fibers[t];
        fiber.state = fresh;
        getcontext(&fiber.start);
        fiber.start.uc_stack = {stacks + t * kStackBytes, 0, kStackBytes};
        makecontext(&fiber.start, enter, 0);
    }
    for (unsigned waiting = threads; waiting && !fault;) {  // Each round ends at a barrier.
        for (unsigned i = 0; i < warps; i++) run_warp(32 * (reverse ? warps - 1 - i : i), reverse);
        waiting = 0;
        for (unsigned t = 0; t < threads; t++)
            if (fibers[t].state == at_block) waiting++, fibers[t].state = ready;
        if (!fault && waiting && waiting < threads) fault = "some threads of a block skipped a barrier";
    }
}

template <class T>
T take(const char* buffer, size_t& offset) {
    T value;
    offset = (offset + alignof(T) - 1) / alignof(T) * alignof(T);
    memcpy(static_cast<void*>(&value), buffer + offset, sizeof value);
    offset += sizeof value;
    return value;
}

// Calls a kernel with arguments packed as the driver takes them. Braces make the reads happen in order.
template <class... A>
struct Call {
    Call(void (*kernel)(A...), A... values) { kernel(values...); }
};

template <class... A>
void unpack_and_call(void (*kernel)(A...), const char* buffer) {
    size_t offset = 0;
    Call<A...>{kernel, take<A>(buffer, offset)...};
}

// Returns null, or what went wrong.
template <auto kernel>
const char* launch(unsigned blocks, unsigned threads, unsigned shared_bytes, const char* buffer, bool reverse) {
    gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
    body = [](const char* packed) { unpack_and_call(kernel, packed); };
    arguments = buffer, fault = nullptr;
    char* const stacks = new char[threads * kStackBytes];
    unsigned char* const shared = reinterpret_cast<unsigned char*>(shared_memory);
    for (unsigned i = 0; i < blocks && !fault; i++) {
        blockIdx = {reverse ? blocks - 1 - i : i, 0, 0};
        memset(shared, kPoison, shared_bytes + 4096);
        run_block(stacks, reverse);
        if (std::count(shared + shared_bytes, shared + shared_bytes + 4096, kPoison) != 4096)
            fault = "a write past the end of shared memory";
    }
    delete[] stacks;
    return fault;
}

template <class T>
std::string declare_parameter() {
    if (std::is_class_v<T>)
        return ".align " + std::to_string(alignof(T)) + " .b8 p[" + std::to_string(sizeof(T)) + "],";
    return (std::is_floating_point_v<T> ? ".f" : ".u") + std::to_string(8 * sizeof(T)) + " p,";
}

// Returns a kernel's parameters as PTX declares them.
template <class... A>
const char* declare(void (*)(A...)) {
    static const std::string text = (std::string() + ... + declare_parameter<A>());
    return text.c_str();
}

}  // namespace host

// -fsanitize=alignment calls this. The thread is abandoned before it makes the access.
extern "C" __attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1(void*, void*) {
    host::fault = "a misaligned access";
    host::wait(host::done);
}

inline void __syncthreads() { host::wait(host::at_block); }
inline void __syncwarp() { host::exchange(0); }
inline unsigned __ballot_sync(unsigned, bool vote) { return host::exchange(vote), host::votes; }
inline unsigned __shfl_sync(unsigned, unsigned word, unsigned lane) { return host::exchange(word), host::words[lane]; }
inline unsigned __shfl_xor_sync(unsigned mask, unsigned word, unsigned flip) {
    return __shfl_sync(mask, word, threadIdx.x % 32 ^ flip);
}
inline unsigned __shfl_up_sync(unsigned mask, unsigned word, unsigned step) {
    return __shfl_sync(mask, word, threadIdx.x % 32 - (threadIdx.x % 32 >= step ? step : 0));
}
inline unsigned atomicAdd(unsigned* total, unsigned more) { return std::exchange(*total, *total + more); }
inline void atomicMax(unsigned long long* most, unsigned long long other) { *most = max(*most, other); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clzll(unsigned long long bits) { return __builtin_clzll(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (((unsigned long long)high << 32 | low) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return result;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline float __fdividef(float a, float b) { return a / b; }
#define __powf powf  // The C library has taken that name.
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
template <class T>
T __ldg(const T* from) {
    return *from;
}
