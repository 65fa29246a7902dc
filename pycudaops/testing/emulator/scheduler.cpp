// Runs a kernel on one CPU thread, with a fiber for each CUDA thread. Every compiled source links its own copy.
//
// Each warp runs as far as it can before the next one starts, so a missing barrier gives a wrong answer in at least
// one of the two orders. Shared memory starts each block as all ones, which is NaN in every floating type.
#include "scheduler.h"

#include <link.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace host {

constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 4096;
constexpr unsigned char kPoison = 0xff;

alignas(1024) uint4 dynamic_shared[(HOST_SHARED_BYTES + kGuardBytes) / sizeof(uint4)];

enum State { unborn, ready, at_warp, at_block, done };

// `setcontext` makes a system call, so it only starts a fiber, which then serves every block. Switches are jumps.
struct Fiber {
    ucontext_t start;
    jmp_buf resume;
    State state;
    uint3 index;
    unsigned mask;  // of the lanes that it waits for, and then of those that it met
    int line;       // of the barrier that it waits at
    Word word;
};

static const char *fault, *arguments;
static Kernel kernel;
static jmp_buf scheduler;
static Fiber fibers[1024], *running;
static unsigned threads;
static bool reverse;
static Word words[32];  // what the lanes of the running warp last gave each other
static Votes votes;

static void wait(State state) {
    running->state = state;
    if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

const Word* meet_in_warp(unsigned& mask, Word word) {
    if (!(mask >> lane() & 1)) fail("a lane is missing from the mask of its own vote or shuffle");
    running->mask = mask, running->word = word;
    wait(at_warp);
    mask = running->mask;
    return words;
}

unsigned lanes_with(Word word, const Word* words, unsigned mask) {
    unsigned found = 0;
    for (unsigned i = 0; i < 32; i++) found |= (words[i] == word) << i;
    return found & mask;
}

Votes meet_in_block(int line, bool vote) {
    running->line = line, running->word = vote;
    wait(at_block);
    return votes;
}

void fail(const char* message) {
    fault = message;
    _longjmp(scheduler, 1);
}

unsigned lane() { return (running - fibers) % 32; }

static void serve_blocks() {
    for (;;) kernel(arguments), wait(done);
}

static void resume(Fiber* fiber) {
    running = fiber, threadIdx = fiber->index;
    if (_setjmp(scheduler)) return;
    if (running->state == unborn) setcontext(&running->start);
    _longjmp(running->resume, 1);
}

// Lets go each group of lanes that is complete, and returns whether there was one.
static bool release_lanes(Fiber* warp, unsigned lanes) {
    unsigned alive = 0, waiting = 0, released = 0;
    for (unsigned i = 0; i < lanes; i++) alive |= (warp[i].state != done) << i, waiting |= (warp[i].state == at_warp) << i;
    for (unsigned i = 0; i < lanes; i++) {
        if (!((waiting & ~released) >> i & 1)) continue;
        const unsigned group = warp[i].mask & alive;
        bool complete = !(group & ~waiting);
        for (unsigned j = 0; j < lanes && complete; j++) complete = !(group >> j & 1) || (warp[j].mask & alive) == group;
        if (complete) released |= group;
    }
    for (unsigned i = 0; i < lanes; i++)
        if (released >> i & 1) words[i] = warp[i].word, warp[i].mask &= alive, warp[i].state = ready;
    if (waiting && !released) fault = "some lanes of a warp skipped a vote or a shuffle";
    return released;
}

// Returns once each lane is at a block's barrier, or done.
static void run_warp(unsigned first) {
    const unsigned lanes = threads - first < 32 ? threads - first : 32;
    do {
        for (unsigned i = 0; i < lanes && !fault; i++) {
            Fiber* const fiber = fibers + first + (reverse ? lanes - 1 - i : i);
            if (fiber->state <= ready) resume(fiber);
        }
    } while (!fault && release_lanes(fibers + first, lanes));
}

static void run_block() {
    const unsigned warps = (threads + 31) / 32;
    for (Fiber* fiber = fibers; fiber < fibers + threads; fiber++)
        if (fiber->state == done) fiber->state = ready;
    do {  // Each round ends at a barrier.
        for (unsigned i = 0; i < warps && !fault; i++) run_warp(32 * (reverse ? warps - 1 - i : i));
        votes = {};
        int line = 0;
        for (Fiber* fiber = fibers; fiber < fibers + threads && !fault; fiber++) {
            if (fiber->state != at_block) continue;
            if (line && fiber->line != line) fault = "the threads of a block wait at different barriers";
            line = fiber->line, votes.yes += fiber->word, votes.threads++, fiber->state = ready;
        }
    } while (!fault && votes.threads);
}

struct Bytes {
    char* start;
    size_t size;

    bool holds(const char* address, size_t count) const { return count <= size && size_t(address - start) <= size - count; }
};

// All that the running kernel may write: the threads' stacks, shared memory, `__device__` variables, and its arrays.
static Bytes stacks, statics, dynamic, globals;
static const Bytes *arrays, *arrays_end;

// A kernel's static `__shared__` variables are compiled as `thread_local`, and nothing else in this library is.
static void find_segments() {
    static thread_local volatile char anchor;
    anchor = 0;  // This makes the loader allocate the segment.
    const auto visit = [](dl_phdr_info* library, size_t, void*) {
        for (const auto* segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++) {
            const Bytes local = {static_cast<char*>(library->dlpi_tls_data), segment->p_memsz};
            const Bytes loaded = {reinterpret_cast<char*>(library->dlpi_addr + segment->p_vaddr), segment->p_memsz};
            if (segment->p_type == PT_TLS && local.holds(const_cast<char*>(&anchor), 1)) statics = local;
            if (segment->p_type == PT_LOAD && loaded.holds(reinterpret_cast<char*>(fibers), 1)) globals = loaded;
        }
        return 0;
    };
    dl_iterate_phdr(visit, nullptr);
}

static void check_store(const char* address, size_t count) {
    if (stacks.holds(address, count) || statics.holds(address, count) || dynamic.holds(address, count)) return;
    if (size_t(address - dynamic.start) < sizeof dynamic_shared) fail("a write past the end of shared memory");
    static const Bytes* last;  // Most stores go to the same array as the one before.
    if (last >= arrays && last < arrays_end && last->holds(address, count)) return;
    for (last = arrays; last < arrays_end; last++)
        if (last->holds(address, count)) return;
    if (!globals.holds(address, count)) fail("a write outside shared memory and the call's arrays");
}

static uint3 unflatten(size_t flat, dim3 sizes) {
    return {unsigned(flat % sizes.x), unsigned(flat / sizes.x % sizes.y), unsigned(flat / sizes.x / sizes.y)};
}

static void prepare(Fiber* fiber, char* stack) {
    fiber->state = unborn, fiber->index = unflatten(fiber - fibers, blockDim);
    getcontext(&fiber->start);
    fiber->start.uc_stack = {stack, 0, kStackBytes};
    makecontext(&fiber->start, serve_blocks, 0);
}

// `sizes` are the grid's and then the block's. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* host_launch(
    Kernel entry, const unsigned* sizes, unsigned shared_bytes, const char* packed_arguments, int last_first,
    const Bytes* writable, int writable_count) {
    gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], sizes[4], sizes[5]};
    threads = blockDim.x * blockDim.y * blockDim.z;
    kernel = entry, arguments = packed_arguments, reverse = last_first, fault = nullptr;
    arrays = writable, arrays_end = writable + writable_count;
    dynamic = {reinterpret_cast<char*>(dynamic_shared), shared_bytes};
    stacks = {static_cast<char*>(malloc(threads * kStackBytes)), threads * kStackBytes};
    for (unsigned t = 0; t < threads; t++) prepare(fibers + t, stacks.start + t * kStackBytes);
    find_segments();

    const size_t blocks = size_t(gridDim.x) * gridDim.y * gridDim.z;
    for (size_t i = 0; i < blocks && !fault; i++) {
        blockIdx = unflatten(reverse ? blocks - 1 - i : i, gridDim);
        memset(statics.start, kPoison, statics.size), memset(dynamic.start, kPoison, dynamic.size + kGuardBytes);
        run_block();
    }
    free(stacks.start);
    return fault;
}

}  // namespace host

// The sanitizers' code calls these before an access is made.
extern "C" {
void __ubsan_handle_type_mismatch_v1(void*, void*) { host::fail("a misaligned access"); }
void __ubsan_handle_out_of_bounds(void*, void*) { host::fail("an index beyond the end of a shared or local array"); }
void __asan_store1_noabort(char* address) { host::check_store(address, 1); }
void __asan_store2_noabort(char* address) { host::check_store(address, 2); }
void __asan_store4_noabort(char* address) { host::check_store(address, 4); }
void __asan_store8_noabort(char* address) { host::check_store(address, 8); }
void __asan_store16_noabort(char* address) { host::check_store(address, 16); }
void __asan_storeN_noabort(char* address, size_t count) { host::check_store(address, count); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}
}
