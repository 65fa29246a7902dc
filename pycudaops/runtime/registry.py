"""`KernelRegistry`: the public face of contexts, compilation and launches."""

import atexit
import os
import threading
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from pycudaops.core.errors import DeviceError, arguments_of
from pycudaops.core.source import Source
from pycudaops.runtime.cuda import driver
from pycudaops.runtime.cuda.context import Context, default_device, primary_wrapper
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.kernel import Kernel


class _Entered(threading.local):
    """For each `with` that this thread is in: its context, and the wrapper that it pushed, if any."""

    def __init__(self) -> None:
        self.stack: list[tuple[Context, Any]] = []


_entered = _Entered()


def _leave() -> Context:
    """Undo the innermost `with`, and return its context."""
    (context, pushed), cuda = _entered.stack[-1], driver.import_pycuda()
    is_left = False  # If Ctrl-C lands while the context is still pushed, its entry must stay for `_leave_all`.
    try:
        while not is_left:  # Contexts that the body left pushed go too: `pop` takes whatever is on top.
            top = None if pushed is None or driver.forked else cuda.Context.get_current()
            is_left = top is None or top.handle == pushed.handle
            if top is not None:
                cuda.Context.pop()
    except cuda.Error as error:
        is_left = True
        raise DeviceError(str(error)) from error
    finally:
        if is_left:
            _entered.stack.pop()
    return context


@atexit.register
def _leave_all() -> None:
    """Ctrl-C can land just as a `with` begins or ends, and PyCUDA aborts at exit if a context is still pushed."""
    while _entered.stack:
        _leave()


class KernelRegistry:
    """Makes a CUDA context current inside `with`, and compiles your own kernels.

    The context is the one that PyCUDA already has current, else the primary context of `device`, which PyTorch and CuPy
    share. Naming a device other than the current context's selects that device's primary context. By default it is the
    thread's current device, else CUDA_DEVICE, else 0.
    Layers need no registry: they run in the context that owns their arrays.
    """

    def __init__(self, device: int | None = None) -> None:
        if device is not None and (isinstance(device, bool) or not isinstance(device, Integral)):
            raise TypeError(f"KernelRegistry: device is {device!r}, but must be an integer or None")
        self._device = None if device is None else int(device)
        if self._device is not None and self._device < 0:
            raise ValueError(f"KernelRegistry: device is {device}, but must not be negative")

    def __repr__(self) -> str:
        return f"KernelRegistry(device={self._device})"

    def __enter__(self) -> Self:
        context = self._gpu().context
        with driver.translated_errors():
            is_current = getattr(driver.load().Context.get_current(), "handle", None) == context.handle
            pushed = None if is_current else primary_wrapper(context.ordinal)
            try:
                if pushed is not None:
                    pushed.push()
            finally:
                _entered.stack.append((context, pushed))
        return self

    def __exit__(self, *exception: object) -> None:
        context = _leave()
        if not _entered.stack and not driver.forked:
            Gpu.of(context).release_memory()

    def _gpu(self) -> Gpu:
        if self._device is not None and self._device >= (count := driver.load().Device.count()):
            raise ValueError(f"KernelRegistry: device is {self._device}, but must be below {count}")
        with driver.translated_errors():
            current = driver.load().Context.get_current()
            context = current and Context.of(current.handle)
        if context and self._device in (None, context.ordinal):
            return Gpu.of(context)
        return Gpu.of(Context.primary(default_device() if self._device is None else self._device))

    def kernel(
        self,
        path: str | os.PathLike[str],
        name: str,
        *,
        defines: Mapping[str, object] | None = None,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
    ) -> Kernel:
        """Return the `extern "C"` kernel `name` of the `.cu` file at `path`, compiled with `defines` as macros.

        Headers are looked for beside the file, in `include_dirs`, and then among ours. `options` are the compiler's.
        The file is compiled again only if it or one of its headers has changed.
        """
        with arguments_of("KernelRegistry"):
            return Kernel(self._gpu, Source.of(Path(path).absolute(), defines or {}, include_dirs, options), name)

    def kernel_from_source(
        self,
        text: str,
        name: str,
        *,
        defines: Mapping[str, object] | None = None,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
    ) -> Kernel:
        """The same as `kernel`, for CUDA code in a string."""
        with arguments_of("KernelRegistry"):
            if not isinstance(text, str):
                raise TypeError(f"text is a {type(text).__name__}, but must be a string of CUDA code")
            return Kernel(self._gpu, Source.of(Path("<source>"), defines or {}, include_dirs, options, code=text), name)
