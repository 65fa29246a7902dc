"""`KernelRegistry`: the public face of contexts, compilation and launches."""

import operator
import os
import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from pycudaops.core.plan import Source
from pycudaops.runtime import driver
from pycudaops.runtime.arrays import common_runner, common_stream, on_device, view
from pycudaops.runtime.context import Context, primary_wrapper
from pycudaops.runtime.launcher import Launcher


class _Entered(threading.local):
    """For each `with` that this thread is in: its context, and the wrapper that it pushed, if any."""

    def __init__(self) -> None:
        self.stack: list[tuple[Context, Any]] = []


_entered = _Entered()


class KernelRegistry:
    """Makes a CUDA context current inside `with`, and compiles your own `.cu` files.

    The context is the one that PyCUDA already has current, else the primary context of `device` (by default 0), which
    PyTorch and CuPy share. Naming a device other than the current context's selects that device's primary context.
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
        cuda = driver.load()
        with driver.translated_errors():
            if self._device is not None and self._device >= (count := cuda.Device.count()):
                raise ValueError(f"KernelRegistry: device is {self._device}, but must be below {count}")
            current, pushed = cuda.Context.get_current(), None
            if current is None or (self._device is not None and current.get_device() != cuda.Device(self._device)):
                current = pushed = primary_wrapper(self._device or 0)
                pushed.push()
            try:
                _entered.stack.append((Context.of(current.handle), pushed))
            except BaseException:
                if pushed is not None:
                    cuda.Context.pop()
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        context, pushed = _entered.stack.pop()
        if driver.forked:
            return
        if not _entered.stack:
            Launcher.of(context).release_scratch()
        if pushed is not None:
            with driver.translated_errors():
                # Contexts that the body left pushed go too: `pop` takes whatever is on top.
                while (top := context.cuda.Context.get_current()) is not None:
                    context.cuda.Context.pop()
                    if top.handle == pushed.handle:
                        break

    def kernel(
        self, path: str | os.PathLike[str], name: str, *, defines: Mapping[str, int | str] | None = None
    ) -> "Kernel":
        """Return the `extern "C"` kernel `name` of the `.cu` file at `path`, compiled with `defines` as macros.

        The file is compiled again only if it or one of its headers has changed.
        """
        for key, value in (defines or {}).items():
            if not isinstance(key, str) or not isinstance(value, str | Integral):
                raise TypeError(f"KernelRegistry: define {key!r} is {value!r}, but must be an integer or a string")
        source = Source.of(Path(path).absolute(), defines or {})
        with self:
            Launcher.of(Context.default()).function(source, name, refresh=True)
        return Kernel(self, source, name)


class Kernel:
    """A kernel from `KernelRegistry.kernel`. Call it to launch it."""

    def __init__(self, registry: KernelRegistry, source: Source, name: str) -> None:
        self._registry, self._source, self._name = registry, source, name

    def __repr__(self) -> str:
        return f"<kernel {self._name} from {self._source}>"

    def __call__(
        self,
        *arguments: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared_bytes: int = 0,
        stream: Any = None,
    ) -> None:
        """Queue a launch in the context that owns the arrays, on a PyCUDA `stream` or else on the arrays' own.

        Arguments are checked against the kernel's signature: a device array for a pointer, a number for a number, and
        a NumPy scalar, a record or `bytes` for a struct or a `__half`.
        """
        views = {
            i: view(argument, self._name, f"argument {i + 1}")
            for i, argument in enumerate(arguments)
            if on_device(argument)
        }
        launcher = common_runner((found.form for found in views.values()), self._name)
        if launcher is None:
            with self._registry:
                launcher = Launcher.of(Context.default())
        function = launcher.function(self._source, self._name)
        for i, parameter in enumerate(function.signature.parameters):
            if i in views and parameter.code != "Q":
                raise TypeError(f"{self._name}: argument {i + 1} is an array, but that parameter is no pointer")
        values = function.signature.convert([views[i].address if i in views else a for i, a in enumerate(arguments)])
        shared = operator.index(shared_bytes)
        if not 0 <= shared <= launcher.limits.shared_bytes:
            raise ValueError(f"{self._name}: shared_bytes is {shared}, but must be 0 to {launcher.limits.shared_bytes}")
        step = function, self._sizes("grid", grid), self._sizes("block", block), shared, tuple(values), tuple
        if stream is None and views:
            stream = common_stream(list(views.values()))
        launcher.queue([step], (), (), stream)

    def _sizes(self, name: str, value: Any) -> tuple[int, ...]:
        sizes = tuple(value) if isinstance(value, Sequence) else (value,)
        if not 1 <= len(sizes) <= 3 or not all(isinstance(size, Integral) and 0 < int(size) < 2**31 for size in sizes):
            raise ValueError(f"{self._name}: {name} is {value!r}, but must be one to three positive integers")
        return tuple(map(int, sizes))
