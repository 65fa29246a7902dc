"""CUDA contexts: which one owns an address, which is the default, and how to make one current."""

import os
import threading
from collections.abc import Callable
from ctypes import byref, c_uint64
from functools import cached_property
from typing import Any, TypeVar

from pycudaops.core.errors import DeviceError, OutOfMemoryError
from pycudaops.runtime.cuda import cards, driver, libcuda

_T = TypeVar("_T")

_contexts: dict[int | None, "Context"] = {}
_contexts_lock = threading.RLock()
_this_thread = threading.local()


class _Asking(threading.local):
    """Where the driver writes the number of a thread's current context."""

    def __init__(self) -> None:
        self.answer = (unique := c_uint64()), byref(unique)


_asking = _Asking()


def primary_wrapper(device: int) -> Any:
    """Return this thread's PyCUDA wrapper of the device's primary context.

    PyCUDA frees memory outside a `with` only in the thread that made its wrapper, so each thread has its own.
    """
    wrappers = vars(_this_thread).setdefault("wrappers", {})
    if device not in wrappers:
        card = driver.load().Device(device)
        libcuda.primary_context(device)  # PyCUDA would hold the GIL while the driver makes it.
        wrappers[device] = driver.keep_for_good(card.retain_primary_context())
    return wrappers[device]


def default_device() -> int:
    """Return the device of this thread's context, as `torch.cuda.set_device` leaves it, else CUDA_DEVICE, else 0."""
    driver.start()
    count = libcuda.device_count()
    if libcuda.current_context() and libcuda.context_id():
        return libcuda.current_device()
    text = os.environ.get("CUDA_DEVICE") or "0"
    if not (text.strip().isdecimal() and int(text) < count):
        raise ValueError(f"CUDA_DEVICE is {text!r}, but must be the number of a device, below {count}")
    return int(text)


def _wrapper_for(handle: int) -> Any:
    """Return a PyCUDA wrapper of a context that someone else made, current or not."""
    cuda = driver.load()
    current = cuda.Context.get_current()
    if current is not None and current.handle == handle:
        return current
    push, pop = libcuda.context_switch(handle)
    push()
    wrapper = cuda.Context.attach()
    libcuda.undo_attach(handle)
    cuda.Context.pop()
    if current is not None:
        pop()  # PyCUDA has pushed its previous context, which was still on the driver's stack.
    return wrapper


class Context:
    """One live CUDA context. Get it from `Context.of`."""

    def __init__(self, handle: int, unique: int | None) -> None:
        self.handle, self.unique = handle, unique
        self._push, self._pop = libcuda.context_switch(handle)
        self._get_id = libcuda.library().cuCtxGetId
        try:
            self._push()
            # No call on a handle is safe once its context is gone, but asking who owns an address is.
            if not libcuda.allocate(witness := c_uint64(), 1):
                raise OutOfMemoryError("out of device memory: the card is full")
            self._witness, self.ordinal = witness.value, libcuda.current_device()
        finally:
            self._pop()
        self.card = libcuda.card_of(self.ordinal)
        self.limits = cards.as_imitated(self.card.limits)
        self.architecture = self.limits.architecture

    @staticmethod
    def of(handle: int) -> "Context":
        unique = libcuda.context_id(handle)
        context = _contexts.get(unique)
        if context is None:
            with _contexts_lock:
                context = _contexts[unique] = _contexts.get(unique) or Context(handle, unique)
        return context

    @staticmethod
    def owning(address: int, device: int | None = None) -> "Context":
        """Mapped memory, and a stream-ordered pool's, has no owner: it gets the primary context of its `device`."""
        driver.start()
        if (handle := libcuda.pointer_context(address)) is not None:
            return Context.of(handle)
        if device is not None or (device := libcuda.pointer_device(address)) is not None:
            return Context.primary(device)
        raise DeviceError(f"address {address:#x} is in no live context: its memory was freed, or its context is gone")

    @staticmethod
    def primary(device: int) -> "Context":
        driver.start()
        return Context.of(libcuda.primary_context(device))

    @staticmethod
    def default() -> "Context":
        """Return this thread's current context, whoever made it so, else the primary one of the default device."""
        driver.start()
        handle = libcuda.current_context()
        return Context.of(handle) if handle and libcuda.context_id() else Context.primary(default_device())

    def is_current(self) -> bool:
        """Every launch asks this. It is also false once a kernel has faulted."""
        unique, into_unique = _asking.answer
        return not (driver.forked or self._get_id(None, into_unique)) and unique.value == self.unique

    def capture_of(self, stream: int) -> int:
        """Return the number of the graph capture that is recording a stream's work, or 0 if that work simply runs."""
        if not stream:
            return 0  # The default stream cannot be captured.
        return libcuda.capture_of(stream) if self.is_current() else self.call(libcuda.capture_of, stream)

    def is_alive(self) -> bool:
        handle = None if driver.forked else libcuda.pointer_context(self._witness)
        return handle is not None and libcuda.context_id(handle) == self.unique

    def require_alive(self) -> None:
        if not self.is_alive():
            raise DeviceError(driver.FORK_ADVICE if driver.forked else "the arrays are in no live context: it is gone")

    def shortage(self, size: int) -> str:
        """Return what to say when `size` bytes cannot be allocated."""
        free, total = self.call(libcuda.memory_info)
        return f"out of device memory: {size:,} bytes wanted, {free:,} of {total:,} free"

    # Ctrl-C can land at the start of any Python function, such as a context manager's exit, and after any call. So each
    # push below is the first call in a `try`, and its pop the first in the `finally`.

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call `function` with this context current for the driver."""
        self.require_alive()
        try:
            self._push()
            return function(*arguments)
        finally:
            self._pop()

    def call_with_pycuda(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """A slower `call`, for what may look at PyCUDA's own stack of contexts, as the making of its objects does."""
        if not driver.has_pycuda():
            return self.call(function, *arguments)
        self.require_alive()
        with driver.translated_errors():
            return self._with_wrapper_pushed(function, *arguments)

    @cached_property
    def _wrapper(self) -> Any:
        return driver.keep_for_good(_wrapper_for(self.handle))

    def _with_wrapper_pushed(self, function: Callable[..., _T], *arguments: Any) -> _T:
        before, push, pop = libcuda.current_context(), self._wrapper.push, driver.load().Context.pop
        try:
            push()
            return function(*arguments)
        finally:
            pop()
            # PyCUDA goes back to the top of its own stack, but PyTorch may have put another context in its place.
            if before is not None and libcuda.current_context() != before:
                libcuda.replace_context(before)
