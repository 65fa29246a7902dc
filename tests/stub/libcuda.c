// A stand-in for NVIDIA's driver, enough to run real PyCUDA without a GPU.
//
// It keeps contexts, their per-thread stacks and allocations as the driver does, and "device" memory is host
// memory. Kernels do not run: a launch is checked against the current context, and recorded.
// STUB_ARCHITECTURE, STUB_DEVICES and STUB_VERSION in the environment describe the machine.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_IMAGE = 200, INVALID_CONTEXT = 201,
       INVALID_HANDLE = 400, ILLEGAL_ADDRESS = 700 };
enum { CONTEXTS = 64, ALLOCATIONS = 4096, CAPACITY = 1 << 30 };

typedef struct { uint64_t id; int device, uses; } Context;
typedef struct { char* start; size_t size; Context* owner; } Allocation;

static Context contexts[CONTEXTS], primary[8];
static Allocation allocations[ALLOCATIONS];
static uint64_t last_id;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread Context* stack[CONTEXTS];
static __thread int depth;

// What tests read.
long stub_initialised, stub_launches, stub_modules, stub_bytes, stub_stream;
char stub_arguments[4096];
char stub_log[4096];  // the latest events and launches, with their streams
long stub_blocked_with_gil;  // how many calls that can block were made by a thread that held Python's GIL
int stub_depth(void) { return depth; }

// What tests write.
char* stub_mapped;    // an address that no context owns, as mapped memory has none
long stub_capturing;  // a stream whose work a graph capture is recording
long stub_faulted;    // whether a kernel has faulted, which spoils its context for good

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int note(const char* what, long stream) {
    pthread_mutex_lock(&lock);
    size_t used = strlen(stub_log) < sizeof stub_log - 64 ? strlen(stub_log) : 0;
    sprintf(stub_log + used, "%s %ld;", what, stream);
    pthread_mutex_unlock(&lock);
    return OK;
}
static void may_block(void) { stub_blocked_with_gil += ((int (*)(void))dlsym(RTLD_DEFAULT, "PyGILState_Check"))(); }
static Context* current(void) { return depth && stack[depth - 1]->uses ? stack[depth - 1] : 0; }

int cuInit(unsigned flags) { stub_initialised = 1; return setting("STUB_DEVICES", 2) ? OK : NO_DEVICE; }
int cuDriverGetVersion(int* version) { *version = setting("STUB_VERSION", 13000); return OK; }
int cuGetErrorString(int status, const char** text) {
    *text = status == ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : "refused by the stub driver";
    return OK;
}
int cuDeviceGetCount(int* count) { *count = setting("STUB_DEVICES", 2); return OK; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return OK; }
int cuDeviceGetName(char* name, int size, int device) { snprintf(name, size, "Stub card %d", device); return OK; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = CAPACITY; return OK; }
int cuDeviceComputeCapability(int* major, int* minor, int device) {
    *major = setting("STUB_ARCHITECTURE", 90) / 10, *minor = setting("STUB_ARCHITECTURE", 90) % 10;
    return OK;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    switch (attribute) {
        case 10: *value = 32; break;      // warp size
        case 16: *value = 132; break;     // multiprocessors
        case 8: case 81: case 97: *value = 65536; break;  // shared memory
        default: *value = 1024;
    }
    return OK;
}

int cuCtxPushCurrent_v2(Context* context) { stack[depth++] = context; return OK; }
int cuCtxPopCurrent_v2(Context** context) { return depth ? (*context = stack[--depth], OK) : INVALID_CONTEXT; }
int cuCtxGetCurrent(Context** context) { *context = depth ? stack[depth - 1] : 0; return OK; }
int cuCtxSetCurrent(Context* context) { depth += !depth, stack[depth - 1] = context; return OK; }
int cuCtxGetDevice(int* device) { return current() ? (*device = current()->device, OK) : INVALID_CONTEXT; }
int cuCtxGetId(Context* context, uint64_t* id) {
    if (!context && stub_faulted) return ILLEGAL_ADDRESS;
    if (!context) context = current();
    return context && context->uses ? (*id = context->id, OK) : INVALID_CONTEXT;
}
int cuCtxAttach(Context** context, unsigned flags) { *context = current(); current()->uses++; return OK; }
int cuCtxCreate_v4(Context** context, void* parameters, unsigned flags, int device) {
    for (*context = contexts; (*context)->uses;) ++*context;  // Handles are reused, as the driver's are.
    **context = (Context){++last_id, device, 1};
    return cuCtxPushCurrent_v2(*context);
}
int cuCtxDetach(Context* context) {
    if (context != current()) return INVALID_CONTEXT;
    if (--context->uses) return OK;
    for (Allocation* a = allocations; a < allocations + ALLOCATIONS; a++)
        if (a->owner == context) stub_bytes -= a->size, free(a->start), *a = (Allocation){0};
    depth--;
    return OK;
}
int cuDevicePrimaryCtxRetain(Context** context, int device) {
    *context = primary + device;
    if (!(*context)->uses) **context = (Context){++last_id, device, 1};
    return OK;
}

int cuMemGetInfo_v2(size_t* available, size_t* total) {
    may_block();
    *available = (*total = CAPACITY) - stub_bytes;
    return OK;
}
int cuMemAlloc_v2(void** address, size_t size) {
    may_block();
    if (stub_faulted) return ILLEGAL_ADDRESS;
    if (!current()) return INVALID_CONTEXT;
    if (size > (size_t)(CAPACITY - stub_bytes)) return OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    Allocation* a = allocations;
    while (a->start) a++;
    *a = (Allocation){*address = aligned_alloc(256, (size + 255) / 256 * 256), size, current()};
    stub_bytes += size;
    pthread_mutex_unlock(&lock);
    return OK;
}
static Allocation* find(char* address) {
    for (Allocation* a = allocations; a < allocations + ALLOCATIONS; a++)
        if (a->start <= address && address < a->start + a->size) return a;
    return 0;
}
int cuMemFree_v2(char* address) {
    may_block();
    pthread_mutex_lock(&lock);
    Allocation* a = find(address);
    if (a) stub_bytes -= a->size, free(a->start), *a = (Allocation){0};
    pthread_mutex_unlock(&lock);
    return a ? OK : INVALID_VALUE;
}
int cuMemAllocAsync(uint64_t* address, size_t size, long stream) { *address = 1 << 20; return note("allocate", stream); }
int cuMemFreeAsync(uint64_t address, long stream) { return note("free", stream); }
int cuPointerGetAttribute(void* value, int attribute, char* address) {
    Allocation* a = find(address);
    if (!a) return INVALID_VALUE;
    if (attribute == 9) *(int*)value = a->owner->device;
    else *(Context**)value = address == stub_mapped ? 0 : a->owner;
    return OK;
}
int cuMemcpyHtoD_v2(void* to, void* from, size_t size) { memcpy(to, from, size); return OK; }
int cuMemcpyDtoD_v2(void* to, void* from, size_t size) { memcpy(to, from, size); return OK; }
int cuMemcpyDtoH_v2(void* to, void* from, size_t size) { memcpy(to, from, size); return OK; }
long stub_page_locked;  // an address on the host
int cuPointerGetAttributes(unsigned count, int* attributes, int** values, long address) {
    *values[0] = address == stub_page_locked;
    return count == 1 && attributes[0] == 2 ? OK : INVALID_VALUE;
}
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t size, long stream) { memcpy(to, from, size); return OK; }
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t size, long stream) { memcpy(to, from, size); return OK; }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t size, long stream) { memcpy(to, from, size); return note("download", stream); }

// A module's handle, and its functions', is the id of the context that loaded it.
int cuModuleLoadDataEx(uint64_t* module, const char* image, unsigned count, int* options, void** values) {
    if (!current()) return INVALID_CONTEXT;
    if (memcmp(image, "\177ELF", 4) && !strstr(image, ".target")) return INVALID_IMAGE;
    for (unsigned i = 0; i < count; i++)
        if (options[i] == 4 || options[i] == 6) values[i] = 0;  // The lengths of the two logs.
    __sync_fetch_and_add(&stub_modules, 1);
    *module = current()->id;
    return OK;
}
int cuModuleGetFunction(uint64_t* function, uint64_t module, const char* name) { *function = module; return OK; }
int cuFuncGetAttribute(int* value, int attribute, uint64_t function) { *value = attribute ? 0 : 1024; return OK; }
int cuStreamCreate(long* stream, unsigned flags) { *stream = 1000 + ++last_id; return OK; }
int cuEventRecord(long event, long stream) { return current() ? note("record", stream) : INVALID_CONTEXT; }
int cuEventElapsedTime(float* milliseconds, long start, long end) { *milliseconds = 1; return OK; }
int cuCtxRecordEvent(Context* context, long event) { return note("record context", context->device); }
int cuStreamWaitEvent(long stream, long event, unsigned flags) { may_block(); return note("wait", stream); }
int cuStreamSynchronize(long stream) { may_block(); return note("synchronize", stream); }
int cuStreamGetCaptureInfo_v2(long stream, int* status, uint64_t* number) {
    *number = *status = stream == stub_capturing;
    return current() ? OK : INVALID_CONTEXT;
}
int cuModuleUnload(uint64_t module) { may_block(); return OK; }
int cuLaunchKernel(uint64_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, long stream, void** parameters, void** extra) {
    may_block();
    if (stub_faulted) return ILLEGAL_ADDRESS;
    if (!current() || current()->id != function) return INVALID_HANDLE;
    if (!gx || !gy || !gz || gy > 65535 || gz > 65535 || !bx || bx * by * bz > 1024) return INVALID_VALUE;
    if (extra) memcpy(stub_arguments, extra[1], *(size_t*)extra[3]);
    stub_stream = stream;
    __sync_fetch_and_add(&stub_launches, 1);
    return note("launch", stream);
}
