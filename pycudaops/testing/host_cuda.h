// Runs a CUDA kernel's source on one CPU thread, with a fiber for each CUDA thread.
//
// Each thread runs as far as it can before the next one starts, so a missing barrier gives a wrong answer in at least
// one of the two orders. Dynamic shared memory must be declared as `extern __shared__ uint4 shared_memory[]`.
#pragma once
#include <cuda_bf16.h>  // NVIDIA's own element and vector types compile as plain C++.
#include <cuda_fp16.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#undef __shared__
#define __shared__ thread_local  // Static at block scope, and still legal after `extern`.
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

using std::max;
using std::min;
static uint3 threadIdx, blockIdx;
static dim3 blockDim, gridDim;
thread_local uint4 shared_memory[(HOST_SHARED_BYTES + 4096) / sizeof(uint4)];

namespace host {

constexpr size_t kStackBytes = 256 << 10;
constexpr unsigned char kPoison = 0xff;  // NaN in every floating type

struct Fiber {
    ucontext_t context;
    bool done;
};

static const char* fault;
static ucontext_t scheduler;
static Fiber fibers[1024], *running;
static void (*body)(const char*);
static const char* arguments;

static void enter() {
    body(arguments);
    running->done = true;
}

static void run_block(char* stacks, bool reverse) {
    const unsigned threads = blockDim.x;
    for (unsigned t = 0; t < threads; t++) {
        Fiber& fiber = fibers[t];
        fiber.done = false;
        getcontext(&fiber.context);
        fiber.context.uc_stack = {stacks + t * kStackBytes, 0, kStackBytes};
        fiber.context.uc_link = &scheduler;
        makecontext(&fiber.context, enter, 0);
    }
    for (unsigned done = 0; !done && !fault;) {  // Each round ends at a barrier.
        for (unsigned i = 0; i < threads && !fault; i++) {
            threadIdx = {reverse ? threads - 1 - i : i, 0, 0};
            running = fibers + threadIdx.x;
            swapcontext(&scheduler, &running->context);
            done += running->done;
        }
        if (!fault && done && done < threads) fault = "some threads of a block skipped a barrier";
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
    setcontext(&host::scheduler);
}

inline void __syncthreads() { swapcontext(&host::running->context, &host::scheduler); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
template <class T>
T __ldg(const T* from) {
    return *from;
}
