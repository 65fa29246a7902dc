"""CUDA contexts: which one owns an address, how to make it current, and the memory allocated in it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pycudaops.core.errors import DeviceError, OutOfMemoryError
from pycudaops.core.plan import Limits
from pycudaops.runtime import driver, libcuda

_T = TypeVar("_T")

_contexts: dict[int | None, "Context"] = {}
_contexts_lock = threading.RLock()
_this_thread = threading.local()


def primary_wrapper(device: int) -> Any:
    """Return this thread's PyCUDA wrapper of the device's primary context.

    PyCUDA frees memory outside a `with` only in the thread that made its wrapper, so each thread has its own.
    """
    wrappers = vars(_this_thread).setdefault("wrappers", {})
    if device not in wrappers:
        wrappers[device] = driver.keep_for_good(driver.load().Device(device).retain_primary_context())
    return wrappers[device]


def _wrapper_for(handle: int) -> Any:
    """Return a PyCUDA wrapper of a context that someone else made, current or not."""
    cuda = driver.load()
    current = cuda.Context.get_current()
    if current is not None and current.handle == handle:
        return current
    libcuda.push_context(handle)
    wrapper = cuda.Context.attach()
    libcuda.undo_attach(handle)
    cuda.Context.pop()
    if current is not None:
        libcuda.pop_context()  # PyCUDA has pushed its previous context, which was still on the driver's stack.
    return wrapper


class Context:
    """One live CUDA context. Get it from `Context.of`."""

    def __init__(self, handle: int, unique: int | None) -> None:
        self.handle, self.unique = handle, unique
        self.cuda = driver.load()
        with driver.translated_errors():
            self._wrapper = driver.keep_for_good(_wrapper_for(handle))
            with self._pushed():
                # No call on a handle is safe once its context is gone, but asking who owns an address is.
                self._witness = int(driver.keep_for_good(self.cuda.mem_alloc(1)))
                self.device, self.ordinal = self.cuda.Context.get_device(), libcuda.current_device()
            major, minor = self.device.compute_capability()
            self.architecture: int = 10 * major + minor
            self.limits = Limits(self.device.multiprocessor_count, self.device.max_shared_memory_per_block_optin)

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
        driver.load()
        if (handle := libcuda.pointer_context(address)) is not None:
            return Context.of(handle)
        if device is not None or (device := libcuda.pointer_device(address)) is not None:
            return Context.primary(device)
        raise DeviceError(f"address {address:#x} is in no live context: its memory was freed, or its context is gone")

    @staticmethod
    def primary(device: int) -> "Context":
        with driver.translated_errors():
            return Context.of(primary_wrapper(device).handle)

    @staticmethod
    def default() -> "Context":
        """Return PyCUDA's current context, else the primary one of the first device."""
        with driver.translated_errors():
            return Context.of((driver.load().Context.get_current() or primary_wrapper(0)).handle)

    def is_alive(self) -> bool:
        handle = None if driver.forked else libcuda.pointer_context(self._witness)
        return handle is not None and libcuda.context_id(handle) == self.unique

    def require_alive(self) -> None:
        if not self.is_alive():
            raise DeviceError(driver.FORK_ADVICE if driver.forked else "the arrays are in no live context: it is gone")

    def shortage(self, size: int) -> str:
        """Return what to say when `size` bytes cannot be allocated."""
        with self.current():
            free, total = self.cuda.mem_get_info()
        return f"out of device memory: {size:,} bytes wanted, {free:,} of {total:,} free"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this context current, for PyCUDA and the driver, and raise PyCUDA's errors as ours."""
        self.require_alive()
        with driver.translated_errors(), self._pushed():
            yield

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call one of PyCUDA's functions that needs only the driver's current context. It is quicker than `current`."""
        self.require_alive()
        libcuda.push_context(self.handle)
        try:
            with driver.translated_errors():
                return function(*arguments)
        finally:
            libcuda.pop_context()

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        before = libcuda.current_context()
        self._wrapper.push()
        try:
            yield
        finally:
            self.cuda.Context.pop()
            # PyCUDA goes back to the top of its own stack, but PyTorch may have put another context in its place.
            if before is not None and libcuda.current_context() != before:
                libcuda.replace_context(before)


class Allocation:
    """Device memory that any thread may let go of, with or without a context."""

    memory: Any = None
    # At exit, `__del__` can run after modules have been emptied.
    _exiting, _kept = staticmethod(sys.is_finalizing), driver.kept

    def __init__(self, context: Context, size: int) -> None:
        self.context, self.size = context, size
        with context.current():
            try:
                self.memory = context.cuda.mem_alloc(min(size, 2**60))  # More would overflow the call.
            except context.cuda.MemoryError:
                raise OutOfMemoryError(context.shortage(size)) from None
        self.address = int(self.memory)

    def __del__(self) -> None:
        if self.memory is None:
            return
        if not self._exiting() and self.context.is_alive():
            with self.context.current():
                del self.memory
        else:
            # It goes with the process, or went with its context, and then the address may be another's by now.
            self._kept.append(self.memory)
