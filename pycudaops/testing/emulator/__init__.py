"""Host emulation: the same `.cu` files and launch plans, compiled by g++ and run on the CPU.

It finds wrong indices, stray writes, misaligned accesses and missing barriers. It says nothing of speed or atomicity.
"""

import ctypes
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.errors import Error
from pycudaops.core.plan import Launch, Limits, Plan
from pycudaops.core.source import Source
from pycudaops.runtime.arrays import LIBRARIES
from pycudaops.runtime.arrays.base import ArrayLibrary, View
from pycudaops.runtime.compile.signature import load_signatures
from pycudaops.runtime.device import Allocator, BoundPlan, ScratchLender, Streams
from pycudaops.runtime.launch.packing import Compiled, Packer, find_signature, pack_launch
from pycudaops.testing.emulator.compiler import ENTRY, LIMITS, compile_for_host

__all__ = ["LIMITS", "EmulatedArray", "Emulator", "KernelFault"]


class KernelFault(Error):
    """A kernel did something that a GPU would refuse, or get wrong."""


class _HostModule:
    def __init__(self, source: Source) -> None:
        binary = compile_for_host(source)
        with tempfile.TemporaryDirectory() as private:
            (path := Path(private, "module.so")).write_bytes(binary.image)
            self._library = ctypes.CDLL(str(path))
        self._library.host_launch.restype = ctypes.c_char_p
        self.signatures, self._running = load_signatures(binary.signatures), threading.Lock()

    def run(self, launch: Launch, arguments: bytes, reverse: bool, writable: Array) -> None:
        """`writable` has a row for each array that the kernel may write: its address and its size."""
        entry, sizes = self._library[ENTRY.format(launch.kernel)], (ctypes.c_uint * 6)(*launch.grid, *launch.block)
        with self._running:  # The library's scheduler has one state.
            fault = self._library.host_launch(
                entry, sizes, launch.shared_bytes, arguments, reverse, writable.ctypes, len(writable)
            )
        if fault:
            raise KernelFault(f"{fault.decode()} in {launch}")


_modules: dict[tuple[Source, str], _HostModule] = {}
_compiling: dict[Source, threading.Lock] = defaultdict(threading.Lock)


def _module(source: Source) -> _HostModule:
    with _compiling[source]:
        if (key := (source, source.files().digest)) not in _modules:
            _modules[key] = _HostModule(source)
        return _modules[key]


def _aligned_bytes(size: int) -> Array:
    """Return poisoned memory, aligned as the driver's is."""
    raw = np.full(size + 256, 0xFF, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:size]


@dataclass(frozen=True, eq=False)
class EmulatedArray:
    """Host memory that layers treat as a device array."""

    data: Array
    emulator: "Emulator"


@dataclass(frozen=True)
class Emulator:
    """A `Device`. With `reverse`, blocks and threads run from the last to the first."""

    reverse: bool = False
    limits: Limits = LIMITS

    def bind(self, plan: Plan, pool: ScratchLender | None, loaded: dict[Any, Any]) -> BoundPlan:
        modules = {source: _module(source) for source in dict.fromkeys(launch.source for launch in plan.launches)}
        packer, places, filling = Packer(), [], threading.Lock()
        for launch in plan.launches:
            signature = find_signature(modules[launch.source].signatures, launch)
            compiled = Compiled(signature, signature.max_threads, static_shared_bytes=0)
            places.append((pack_launch(packer, launch, compiled, self.limits), signature.size))

        def run(values: tuple[Any, ...], streams: Streams) -> None:
            if plan.scratch_bytes:
                values += ((_scratch := _aligned_bytes(plan.scratch_bytes)).ctypes.data,)
            writable = np.array([(values[each.slot] + each.offset, each.nbytes) for each in plan.arrays], np.uint64)
            with filling:
                for write, offset, pick in packer.runs():
                    write(packer.data, offset, *pick(values))
                packed = bytes(packer.data)
            for launch, (start, size) in zip(plan.launches, places, strict=True):
                modules[launch.source].run(launch, packed[start : start + size], self.reverse, writable)

        return run

    def wait(self, stream: int) -> None:
        """Every launch has finished by the time that it returns."""

    def allocate(self, shape: Shape, dtype: DType) -> EmulatedArray:
        return EmulatedArray(_aligned_bytes(prod(shape) * dtype.itemsize).view(dtype).reshape(shape), self)

    def allocator(self, shape: Shape, dtype: DType) -> Allocator:
        return lambda _: (array := self.allocate(shape, dtype), array.data.ctypes.data)

    def upload(self, host: Array, *, out: EmulatedArray | None = None) -> EmulatedArray:
        array = out or self.allocate(host.shape, host.dtype)
        array.data[...] = host
        return array

    def download(self, array: EmulatedArray) -> Array:
        return array.data.copy()

    def downloader(self) -> Callable[[EmulatedArray], Array]:
        return self.download

    def read(self, address: int, shape: Shape, dtype: DType) -> Array:
        return np.frombuffer(ctypes.string_at(address, prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def window(self, array: EmulatedArray, start: int, shape: Shape) -> EmulatedArray:
        return EmulatedArray(array.data.reshape(-1)[start : start + prod(shape)].reshape(shape), self)

    def free_bytes(self) -> int:
        return sys.maxsize

    def release_memory(self) -> None:
        """Scratch lasts for one call."""


class _EmulatedArrays(ArrayLibrary):
    def accepts(self, kind: type) -> bool:
        return kind is EmulatedArray

    def view(self, array: EmulatedArray, name: str) -> View:
        return self.describe(name, array.data.shape, array.data.dtype, array.emulator, array.data.ctypes.data)


LIBRARIES.append(_EmulatedArrays())
