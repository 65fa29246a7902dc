"""The few driver calls that PyCUDA does not wrap, or that must work without it."""

import ctypes
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache

from pycudaops.core.errors import DeviceError, UnavailableError

_POINTER_CONTEXT, _POINTER_DEVICE = 1, 9  # CU_POINTER_ATTRIBUTE_CONTEXT and _DEVICE_ORDINAL
_EVENT_WITHOUT_TIMING = 2


@cache
def _library() -> ctypes.PyDLL:
    try:
        # PyDLL keeps the GIL: these calls take less time than releasing it.
        return ctypes.PyDLL("libcuda.so.1")
    except OSError:
        raise UnavailableError(
            "no NVIDIA driver was found (libcuda.so.1). Install one from https://www.nvidia.com/drivers, "
            "or start the container with --gpus all"
        ) from None


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise DeviceError(f"{name} failed with CUDA error {status}")


def driver_version() -> tuple[int, int]:
    """Return the newest CUDA release that the driver runs. This does not initialise CUDA."""
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value // 1000, version.value % 1000 // 10


def pointer_context(address: int) -> int | None:
    """Return the handle of the context that owns `address`, or None if no live one does."""
    handle = c_void_p()
    _library().cuPointerGetAttribute(byref(handle), _POINTER_CONTEXT, c_uint64(address))
    return handle.value


def pointer_device(address: int) -> int | None:
    """Return the ordinal of the device that holds `address`, or None if none does."""
    ordinal = c_int()
    failed = _library().cuPointerGetAttribute(byref(ordinal), _POINTER_DEVICE, c_uint64(address))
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
    return None if _library().cuCtxGetId(handle and c_void_p(handle), byref(unique)) else unique.value


def current_context() -> int | None:
    handle = c_void_p()
    _call("cuCtxGetCurrent", byref(handle))
    return handle.value


def replace_context(handle: int) -> None:
    _call("cuCtxSetCurrent", c_void_p(handle))


def push_context(handle: int) -> None:
    _call("cuCtxPushCurrent_v2", c_void_p(handle))


def pop_context() -> None:
    _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def create_event() -> c_void_p:
    event = c_void_p()
    _call("cuEventCreate", byref(event), _EVENT_WITHOUT_TIMING)
    return event


def order(first: int, then: int, event: c_void_p) -> None:
    """Make later work on the stream `then` wait for all that is now queued on the stream `first`."""
    library = _library()
    if status := library.cuEventRecord(event, c_void_p(first)) or library.cuStreamWaitEvent(c_void_p(then), event, 0):
        raise DeviceError(f"stream {then:#x} cannot wait for stream {first:#x}: CUDA error {status}")


def undo_attach(handle: int) -> None:
    """Give back the use count that `Context.attach` took, so that the owner can still destroy its context."""
    _call("cuCtxDetach", c_void_p(handle))
