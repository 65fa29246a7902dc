"""`KernelRegistry`: the public face of contexts, compilation and launches."""

import operator
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from pycudaops.core.errors import arguments_of
from pycudaops.core.plan import Dim3, as_dim3
from pycudaops.core.source import Source
from pycudaops.runtime import driver
from pycudaops.runtime.arrays import on_device, view
from pycudaops.runtime.arrays.base import common_device, distinct_streams
from pycudaops.runtime.context import Context, primary_wrapper
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.launcher import Step, launcher
from pycudaops.runtime.modules import Function
from pycudaops.runtime.packing import Packer

_ANY_SIZE: Dim3 = (2**31 - 1,) * 3  # The driver refuses what the card cannot do.


class _Entered(threading.local):
    """For each `with` that this thread is in: its context, and the wrapper that it pushed, if any."""

    def __init__(self) -> None:
        self.stack: list[tuple[Context, Any]] = []


_entered = _Entered()


class KernelRegistry:
    """Makes a CUDA context current inside `with`, and compiles your own kernels.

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
            Gpu.of(context).release_scratch()
        if pushed is not None:
            with driver.translated_errors():
                # Contexts that the body left pushed go too: `pop` takes whatever is on top.
                while (top := context.cuda.Context.get_current()) is not None:
                    context.cuda.Context.pop()
                    if top.handle == pushed.handle:
                        break

    def kernel(
        self,
        path: str | os.PathLike[str],
        name: str,
        *,
        defines: Mapping[str, object] | None = None,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
    ) -> "Kernel":
        """Return the `extern "C"` kernel `name` of the `.cu` file at `path`, compiled with `defines` as macros.

        Headers are looked for beside the file, in `include_dirs`, and then among ours. `options` are for nvcc. The file
        is compiled again only if it or one of its headers has changed.
        """
        with arguments_of("KernelRegistry"):
            return Kernel(self, Source.of(Path(path).absolute(), defines or {}, include_dirs, options), name)

    def kernel_from_source(
        self,
        text: str,
        name: str,
        *,
        defines: Mapping[str, object] | None = None,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
    ) -> "Kernel":
        """The same as `kernel`, for CUDA code in a string."""
        with arguments_of("KernelRegistry"):
            if not isinstance(text, str):
                raise TypeError(f"text is a {type(text).__name__}, but must be a string of CUDA code")
            return Kernel(self, Source.of(Path("<source>"), defines or {}, include_dirs, options, code=text), name)


class Kernel:
    """A kernel from a `KernelRegistry`. Call it to launch it."""

    def __init__(self, registry: KernelRegistry, source: Source, name: str) -> None:
        self._registry, self._source, self._name = registry, source, name
        self._functions: dict[Gpu, Function] = {}
        self._function(self._default_gpu())

    def __repr__(self) -> str:
        return f"<kernel {self._name} from {self._source}>"

    def _default_gpu(self) -> Gpu:
        with self._registry:
            return Gpu.default()

    def _function(self, gpu: Gpu) -> Function:
        if gpu not in self._functions:
            module = gpu.modules.get(self._source, named=False, check_system_headers=True)
            if self._name not in module.signatures:
                raise ValueError(
                    f"name is {self._name!r}, but must be one of the kernels in {self._source.path}: "
                    f'{sorted(module.signatures)}. Declare kernels extern "C"'
                )
            self._functions[gpu] = module.function(self._name)
        return self._functions[gpu]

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
        with arguments_of(self._name):
            views = {i: view(given, f"argument {i + 1}") for i, given in enumerate(arguments) if on_device(given)}
            gpu = common_device(found.traits for found in views.values()) or self._default_gpu()
            function, compiled = self._function(gpu)
            parameters = compiled.signature.parameters
            if len(arguments) != len(parameters):
                raise TypeError(f"it takes {len(parameters)} arguments, but got {len(arguments)}")
            for i in views:
                if parameters[i][1][:2] != ("word", 8):
                    raise TypeError(f"argument {i + 1} is an array, but that parameter is no pointer")
            packer = Packer()
            values = [views[i].address if i in views else given for i, given in enumerate(arguments)]
            place = packer.add(compiled.signature, values)
            shared = operator.index(shared_bytes)
            if not 0 <= shared <= gpu.limits.shared_bytes:
                raise ValueError(f"shared_bytes is {shared}, but must be 0 to {gpu.limits.shared_bytes}")
            sizes = as_dim3("grid", grid, _ANY_SIZE), as_dim3("block", block, _ANY_SIZE)
        streams = distinct_streams(found.stream for found in views.values()) if stream is None else (stream.handle,)
        must_wait = any(found.traits.library.must_wait for found in views.values())
        if must_wait and stream is not None:
            streams = distinct_streams((*streams, 0))  # Borrowed arrays are ready in the order of the default stream.
        launcher(gpu.context, [Step(self._name, function, *sizes, shared, *place)], packer)((), streams)
        if must_wait:
            gpu.wait(streams[0])
