"""`Kernel`: a user's own kernel, launched with no layer around it."""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pycudaops.core.bounded import BoundedCache
from pycudaops.core.errors import arguments_of
from pycudaops.core.plan import Scalar, as_dim3
from pycudaops.core.source import Source
from pycudaops.runtime.arrays import library_of, on_device, view
from pycudaops.runtime.arrays.base import View, common_device, distinct_streams
from pycudaops.runtime.compile.signature import CType
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.launch.launcher import Geometry, Launcher, Step
from pycudaops.runtime.launch.modules import Function
from pycudaops.runtime.launch.packing import Packer, can_point_to

_ANY_SIZE = (2**31 - 1,) * 3  # The driver refuses what the card cannot do.


class _Warm(NamedTuple):
    """A launch that has been checked, and that needs only new values for arguments of the same types."""

    gpu: Gpu
    queue: Callable[..., None]
    arrays: list[tuple[int, Callable[[Any, str], View], CType | None]]  # position, library's `view`, and element
    structs: list[tuple[int, int]]  # the position and size of each


class Kernel:
    """A kernel from a `KernelRegistry`. Call it to launch it."""

    def __init__(self, default_gpu: Callable[[], Gpu], source: Source, name: str) -> None:
        self._default_gpu, self._source, self._name = default_gpu, source, name
        self._functions: dict[Gpu, Function] = {}
        self._warm: dict[tuple[type, ...], _Warm] = {}
        self._geometries = BoundedCache[tuple[Any, ...], Geometry](limit=1024)
        self._function(default_gpu())

    def __repr__(self) -> str:
        return f"<kernel {self._name} from {self._source}>"

    def _function(self, gpu: Gpu) -> Function:
        if gpu not in self._functions:
            (module,) = gpu.modules.get([self._source], named=False, check_system_headers=True)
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

        Arguments are checked against the kernel's signature: a device array of its type for a pointer, a number for a
        number, and a NumPy scalar, a record or `bytes` for a struct or a `__half`.
        """
        try:
            gpu, queue, arrays, structs = self._warm[tuple(map(type, arguments))]
            key, values, streams = (grid, block, shared_bytes, gpu), list(arguments), []
            for i, view_of, element in arrays:
                traits, values[i], _, own_stream, _ = view_of(values[i], "")
                if traits.device is not gpu or not can_point_to(element, traits.dtype):
                    raise LookupError
                streams.append(own_stream)
            for i, size in structs:
                values[i] = values[i] if type(values[i]) is bytes else values[i].tobytes()
                if len(values[i]) != size:
                    raise LookupError
            if stream is not None:
                streams = [stream.handle]
            elif not arrays or streams.count(streams[0]) < len(streams):
                streams = list(distinct_streams(streams))
            else:
                del streams[1:]
            if not arrays and gpu is not self._default_gpu():
                raise LookupError
            queue(tuple(values), streams, self._geometries.get(key) or self._geometries.keep(key, _geometry(*key)))
            return
        except (LookupError, TypeError, ValueError, OverflowError, struct.error):
            pass  # Nothing has been launched. The full check either takes the call, or says what is wrong with it.
        self._check_and_launch(arguments, grid, block, shared_bytes, stream)

    def _check_and_launch(self, arguments: tuple[Any, ...], grid: Any, block: Any, shared: Any, stream: Any) -> None:
        with arguments_of(self._name):
            views = {i: view(given, f"argument {i + 1}") for i, given in enumerate(arguments) if on_device(given)}
            gpu = common_device(found.traits for found in views.values()) or self._default_gpu()
            function, (signature, _, _) = self._function(gpu)
            types = [ctype for _, ctype in signature.parameters]
            if len(arguments) != len(types):
                raise TypeError(f"it takes {len(types)} arguments, but got {len(arguments)}")
            for i, found in views.items():
                if str(types[i]) != "word64":
                    raise TypeError(f"argument {i + 1} is an array, but that parameter is no pointer")
                if not can_point_to(types[i].element, found.traits.dtype):
                    raise TypeError(
                        f"argument {i + 1} is an array of {found.traits.dtype}, but must be one of {types[i].element}"
                    )
            values = [views[i].address if i in views else given for i, given in enumerate(arguments)]
            geometry, packer = _geometry(grid, block, shared, gpu), Packer()
            step = Step(self._name, function, geometry, packer.add(signature, values), signature.size)
        streams = distinct_streams(found.stream for found in views.values()) if stream is None else (stream.handle,)
        must_wait = any(found.traits.library.must_wait for found in views.values())
        if must_wait and stream is not None:
            streams = distinct_streams((*streams, 0))  # Borrowed arrays are ready in the order of the default stream.
        Launcher(gpu.context, [step], packer).queue((), streams)
        if must_wait:
            gpu.wait(streams[0])
            return
        kinds = tuple(map(type, arguments))
        if all(kinds[i] in library_of for i in views) and (kinds not in self._warm or self._warm[kinds].gpu is not gpu):
            (packer := Packer()).add(signature, [Scalar("", slot) for slot in range(len(types))])
            self._warm[kinds] = _Warm(
                gpu,
                Launcher(gpu.context, [step], packer).queue,
                arrays=[(i, library_of[kinds[i]].view, types[i].element) for i in views],
                structs=[(i, ctype.size) for i, ctype in enumerate(types) if ctype.kind == "struct"],
            )


def _geometry(grid: Any, block: Any, shared_bytes: Any, gpu: Gpu) -> Geometry:
    if not 0 <= (shared := operator.index(shared_bytes)) <= gpu.context.limits.shared_bytes:
        raise ValueError(f"shared_bytes is {shared}, but must be 0 to {gpu.context.limits.shared_bytes}")
    return *as_dim3("grid", grid, _ANY_SIZE), *as_dim3("block", block, _ANY_SIZE), shared
