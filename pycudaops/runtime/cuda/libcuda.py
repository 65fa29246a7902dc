"""The driver's calls. They need no PyCUDA, which also holds the GIL in many of them.

Nearly any call can block, if only on the driver's lock, until queued work has run. That work may be a host callback in
Python, so every call here lets go of the GIL.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, partial
from typing import NamedTuple

from pycudaops.core.errors import DeviceError, UnavailableError
from pycudaops.core.plan import Limits

_POINTER_CONTEXT, _POINTER_MEMORY_TYPE, _POINTER_DEVICE = 1, 2, 9  # of CUpointer_attribute
_MAX_THREADS, _STATIC_SHARED, _MAX_DYNAMIC_SHARED = 0, 1, 8  # of CUfunction_attribute
_MULTIPROCESSORS, _MOST_SHARED = 16, 97  # of CUdevice_attribute
_EVENT_WITHOUT_TIMING, _NON_BLOCKING = 2, 1
_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
"""The handles that name the two default streams. We write 0 for the first, as PyCUDA does."""


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        if sys.platform == "win32":
            raise UnavailableError("on Windows the GPU is reached only from WSL") from None
        raise UnavailableError(
            "no NVIDIA driver was found (libcuda.so.1). Install one from https://www.nvidia.com/drivers, "
            "or start the container with --gpus all"
        ) from None


def failure(what: str, status: int) -> DeviceError:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    return DeviceError(f"{what} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        raise failure(name, status)


def driver_version() -> tuple[int, int]:
    """Return the newest CUDA release that the driver runs. This does not initialise CUDA."""
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value // 1000, version.value % 1000 // 10


def start() -> None:
    _call("cuInit", 0)


def device_count() -> int:
    _call("cuDeviceGetCount", byref(count := c_int()))
    return count.value


class Card(NamedTuple):
    name: str
    total_bytes: int
    limits: Limits


def card_of(device: int) -> Card:
    name, total = ctypes.create_string_buffer(256), c_size_t()
    major, minor, multiprocessors, shared = c_int(), c_int(), c_int(), c_int()
    _call("cuDeviceGetName", name, len(name), device)
    _call("cuDeviceTotalMem_v2", byref(total), device)
    _call("cuDeviceComputeCapability", byref(major), byref(minor), device)
    _call("cuDeviceGetAttribute", byref(multiprocessors), _MULTIPROCESSORS, device)
    _call("cuDeviceGetAttribute", byref(shared), _MOST_SHARED, device)
    limits = Limits(multiprocessors.value, shared.value, architecture=10 * major.value + minor.value)
    return Card(name.value.decode(), total.value, limits)


def first_architecture() -> int | None:
    """Return that of the first card, such as 90, or None if there is no card."""
    return None if library().cuInit(0) or not device_count() else card_of(0).limits.architecture


@cache
def primary_context(device: int) -> int:
    """Return the handle of a device's primary context, which we never release."""
    _call("cuDevicePrimaryCtxRetain", byref(handle := c_void_p()), device)
    return handle.value or 0


def pointer_context(address: int) -> int | None:
    """Return the handle of the context that owns `address`, or None if no live one does."""
    handle = c_void_p()
    library().cuPointerGetAttribute(byref(handle), _POINTER_CONTEXT, c_uint64(address))
    return handle.value


def pointer_device(address: int) -> int | None:
    """Return the ordinal of the device that holds `address`, or None if none does."""
    ordinal = c_int()
    failed = library().cuPointerGetAttribute(byref(ordinal), _POINTER_DEVICE, c_uint64(address))
    return None if failed else ordinal.value


def current_device() -> int:
    ordinal = c_int()
    _call("cuCtxGetDevice", byref(ordinal))
    return ordinal.value


def context_id(handle: int | None = None) -> int | None:
    """Return a number that no other context of this process has; handles, by contrast, are reused.

    Without a handle it is that of the current context, or None if there is none.
    """
    unique = c_uint64()
    return None if library().cuCtxGetId(handle and c_void_p(handle), byref(unique)) else unique.value


def current_context() -> int | None:
    handle = c_void_p()
    _call("cuCtxGetCurrent", byref(handle))
    return handle.value


def replace_context(handle: int) -> None:
    _call("cuCtxSetCurrent", c_void_p(handle))


def context_switch(handle: int) -> tuple[Callable[[], int], Callable[[], int]]:
    """Return calls that push a context and pop it. They run no Python code, so Ctrl-C cannot land inside them."""
    return (
        partial(library().cuCtxPushCurrent_v2, c_void_p(handle)),
        partial(library().cuCtxPopCurrent_v2, byref(c_void_p())),
    )


def order(first: Sequence[int], then: Sequence[int]) -> None:
    """Make later work on the streams `then` wait for all that is now queued on the streams `first`."""
    # The event is a new one, since one that is shared would tie a stream under graph capture to others that are not.
    event = c_void_p()
    _call("cuEventCreate", byref(event), _EVENT_WITHOUT_TIMING)
    try:
        for earlier in first:
            _call("cuEventRecord", event, c_void_p(earlier))
            for later in then:
                _call("cuStreamWaitEvent", c_void_p(later), event, 0)
    finally:
        library().cuEventDestroy_v2(event)


def order_default_stream_last(context: int) -> None:
    """Make later work on the default stream wait for all that is now queued in the context, by anyone on any stream."""
    if not hasattr(library(), "cuCtxRecordEvent"):  # It came with driver 555. Before that, the host must wait.
        wait_for_context()
        return
    event = c_void_p()
    _call("cuEventCreate", byref(event), _EVENT_WITHOUT_TIMING)
    try:
        _call("cuCtxRecordEvent", c_void_p(context), event)
        _call("cuStreamWaitEvent", None, event, 0)
    finally:
        library().cuEventDestroy_v2(event)


def new_stream() -> int:
    """Return one that does not wait for the default stream by itself. It lasts as long as its context."""
    stream = c_void_p()
    _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    return stream.value or 0


def copy_to_device(address: int, host: int, size: int) -> None:
    """Queue a copy on the default stream. The host's memory may be changed as soon as this returns."""
    _call("cuMemcpyHtoDAsync_v2", c_uint64(address), c_void_p(host), c_size_t(size), None)
    # The driver reads page-locked memory late, and any other at once. Only this form of the question takes an address
    # that the driver does not know without an error, which compute-sanitizer would report.
    wanted, answers = (c_int * 1)(_POINTER_MEMORY_TYPE), (c_void_p * 1)(ctypes.addressof(kind := c_int()))
    if library().cuPointerGetAttributes(1, wanted, answers, c_uint64(host)) or kind.value:
        wait_for_stream(0)


def copy_on_device(target: int, source: int, size: int) -> None:
    """Queue a copy on the default stream."""
    _call("cuMemcpyDtoDAsync_v2", c_uint64(target), c_uint64(source), c_size_t(size), None)


def copy_to_host(host: int, address: int, size: int, stream: int) -> None:
    """Wait for `stream`, and then copy on it."""
    wait_for_stream(stream)
    _call("cuMemcpyDtoHAsync_v2", c_void_p(host), c_uint64(address), c_size_t(size), c_void_p(stream))
    wait_for_stream(stream)


def time_on_default_stream(prepare: Callable[[], object], work: Callable[[], object], repeats: int) -> list[float]:
    """Queue `prepare` and then `work`, again and again. Return the device's milliseconds for each `work`."""
    pairs, times = [(c_void_p(), c_void_p()) for _ in range(repeats)], [c_float() for _ in range(repeats)]
    events, record = [event for pair in pairs for event in pair], library().cuEventRecord
    try:
        for event in events:
            _call("cuEventCreate", byref(event), 0)
        for start, end in pairs:
            prepare()
            record(start, None)
            work()
            record(end, None)
        wait_for_context()
        for time, pair in zip(times, pairs, strict=True):
            _call("cuEventElapsedTime", byref(time), *pair)
    finally:
        for event in filter(None, events):
            library().cuEventDestroy_v2(event)
    return [time.value for time in times]


def wait_for_stream(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def wait_for_context() -> None:
    _call("cuCtxSynchronize")


def capture_of(stream: int) -> int:
    status, number = c_int(), c_uint64()
    _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), byref(status), byref(number), None, None, None)
    return number.value if status.value else 0


def memory_info() -> tuple[int, int]:
    """Return the free and the total bytes of the current context's card."""
    free, total = c_size_t(), c_size_t()
    _call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


def allocate(address: c_uint64, size: int, stream: int | None = None) -> bool:
    """Set `address` to new memory, or return False if there is too little. With `stream`, it is queued there."""
    arguments = byref(address), c_size_t(min(size, 2**60))  # More would overflow the call.
    if stream is None:
        status = library().cuMemAlloc_v2(*arguments)
    else:
        status = library().cuMemAllocAsync(*arguments, c_void_p(stream))
    if status not in (0, _OUT_OF_MEMORY):
        raise failure("an allocation", status)
    return not status


def free(address: c_uint64, stream: int | None = None) -> None:
    """This fails only after an earlier failure, which has been reported or will be by the next call."""
    if stream is None:
        library().cuMemFree_v2(address)
    else:
        library().cuMemFreeAsync(address, c_void_p(stream))


def load_module(image: bytes) -> c_void_p:
    module = c_void_p()
    _call("cuModuleLoadDataEx", byref(module), image, 0, None, None)
    return module


def get_function(module: c_void_p, name: str) -> c_void_p:
    function = c_void_p()
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    return function


def function_limits(function: c_void_p) -> tuple[int, int]:
    """Return the most threads in a block, and the bytes of static shared memory."""
    threads, static_bytes = c_int(1024), c_int()
    _call("cuFuncGetAttribute", byref(threads), _MAX_THREADS, function)
    _call("cuFuncGetAttribute", byref(static_bytes), _STATIC_SHARED, function)
    return threads.value, static_bytes.value


def allow_dynamic_shared(function: c_void_p, size: int) -> None:
    """A kernel gets more than 48 KB only if it asks."""
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, size)


def undo_attach(handle: int) -> None:
    """Give back the use count that `Context.attach` took, so that the owner can still destroy its context."""
    _call("cuCtxDetach", c_void_p(handle))
