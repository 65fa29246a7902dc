"""Starts the driver on first use, and PyCUDA where it is installed, and turns PyCUDA's failures into ours."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

from pycudaops.core.errors import DeviceError, UnavailableError
from pycudaops.runtime.cuda import libcuda

_T = TypeVar("_T")

FORK_ADVICE = "CUDA does not survive a fork: start worker processes with multiprocessing's `spawn` method"

forked = False
"""Whether this process was forked from one in which we had used CUDA."""


def _note_fork() -> None:
    global forked
    forked = forked or _start.cache_info().currsize > 0


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_note_fork)


def require_recent() -> None:
    if libcuda.driver_version() < (12, 0):
        raise UnavailableError("the NVIDIA driver is too old: update it to 525 or later")


@cache
def import_pycuda() -> Any:
    """Return `pycuda.driver` without initialising CUDA."""
    require_recent()
    try:
        import pycuda.driver
    except ImportError as error:
        raise UnavailableError(f"PyCUDA cannot be imported ({error}). Run `pycudaops setup-gpu`") from error
    return pycuda.driver


@cache
def has_pycuda() -> bool:
    """Only `GPUArray`s, `KernelRegistry` and nvcc need it."""
    with suppress(UnavailableError):
        return bool(import_pycuda())
    return False


@cache
def _start() -> None:
    require_recent()
    try:
        libcuda.start()
    except DeviceError as error:
        # This is how the driver refuses a child of a process in which anyone has used CUDA.
        advice = FORK_ADVICE if "initialization error" in str(error) else "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        raise UnavailableError(f"the driver offers no GPU ({error}). {advice}") from error


def start() -> None:
    if forked:
        raise DeviceError(FORK_ADVICE)
    _start()


def load() -> Any:
    """Return `pycuda.driver`, with the driver started."""
    start()
    return import_pycuda()


@contextmanager
def translated_errors() -> Iterator[None]:
    cuda = load()
    try:
        yield
    except cuda.Error as error:
        raise DeviceError(str(error)) from error


kept: list[Any] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))  # The list outlives the interpreter.


def keep_for_good(value: _T) -> _T:
    """Never destroy `value`, not even at exit.

    PyCUDA's destructors warn or disturb the context stack when they run in the wrong thread, in a forked child or after
    their context has gone. The driver reclaims the resource with its context.
    """
    kept.append(value)
    return value
