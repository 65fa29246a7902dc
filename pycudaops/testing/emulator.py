"""Host emulation: the same `.cu` files and launch plans, compiled by g++ and run on the CPU.

It finds wrong indices, misaligned accesses and missing barriers. It says nothing of speed, memory ordering or PyCUDA.
"""

import atexit
import ctypes
import functools
import shutil
import struct
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.errors import CompileError, Error
from pycudaops.core.plan import Launch, Limits, Plan, Slot, Source
from pycudaops.runtime import cache, toolkit
from pycudaops.runtime.arrays import BoundPlan, DeviceLibrary, Pool, View
from pycudaops.runtime.signature import parse_signatures

LIMITS = Limits(multiprocessors=132, shared_bytes=227 * 1024)
"""An H100's, so that plans are the same as there."""

_HEADER = Path(__file__).with_name("host_cuda.h")
# Every variant is a library with the same symbols, so all but the two exports must stay private to it.
_OPTIONS = ("-std=c++17", "-w", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique", "-fsanitize=alignment")
_EXPORTS = """
#define EXPORT extern "C" __attribute__((visibility("default"))) const char*
EXPORT host_declare() { return host::declare(KERNEL); }
EXPORT host_launch(unsigned blocks, unsigned threads, unsigned shared, char* arguments, int reverse) {
    return host::launch<KERNEL>(blocks, threads, shared, arguments, reverse);
}
"""
_precompiling = threading.Lock()


class KernelFault(Error):
    """A kernel or its launch did something that a GPU would refuse, or get wrong."""


def _run_compiler(what: object, *command: str | Path) -> None:
    if (finished := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise CompileError(f"{what} did not compile for the host:\n{finished.stderr}")


@functools.cache
def _precompiled_header(*command: str | Path) -> Path:
    """CUDA's headers take most of a compilation's time, so each process reads them once."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    header = Path(shutil.copy(_HEADER, folder))
    _run_compiler(_HEADER, *command, "-x", "c++-header", header, "-o", f"{header}.gch")
    return header


def _compile(source: Source, kernel: str, private: Path) -> cache.Binary:
    compiler, headers = toolkit.find_host_compiler(), toolkit.find_headers()
    command = (compiler, *_OPTIONS, f"-DHOST_SHARED_BYTES={LIMITS.shared_bytes}", f"-I{headers}", f"-I{headers}/cccl")
    entry = cache.entry_for(source, compiler, command, kernel, _HEADER.read_text(), _EXPORTS)
    if binary := cache.read(entry):
        return binary
    with _precompiling:
        header = _precompiled_header(*command)
    main, built, output, started = private / "main.cpp", private / "main.o", private / "built.so", time.time()
    main.write_text(f'#include "{header}"\n#define KERNEL {kernel}\n{source.text}{_EXPORTS}')
    # Linked apart, since -fsanitize would link libubsan, and the header has its own handler.
    _run_compiler(source, *command, "-save-temps=obj", "-c", main, "-o", built)
    _run_compiler(source, compiler, "-shared", built, "-o", output)
    binary = cache.Binary(output.read_bytes(), "", cache.digest_inputs(private, started))
    cache.write(entry, binary)
    return binary


class _HostKernel:
    def __init__(self, source: Source, kernel: str) -> None:
        with tempfile.TemporaryDirectory() as private:
            path = Path(private, "kernel.so")
            path.write_bytes(_compile(source, kernel, Path(private)).image)
            self._library = ctypes.CDLL(str(path))
        self._library.host_declare.restype = self._library.host_launch.restype = ctypes.c_char_p
        self._signature = parse_signatures(f".entry {kernel}({self._library.host_declare().decode()})")[kernel]

    def run(self, launch: Launch, values: Sequence[int | float], limits: Limits, reverse: bool) -> None:
        arguments = [values[a.index] if isinstance(a, Slot) else a for a in launch.arguments]
        packed = struct.pack("=" + self._signature.format, *self._signature.convert(arguments))
        if not (
            0 < launch.blocks < 2**31
            and 0 < launch.threads <= 1024
            and 0 <= launch.shared_bytes <= limits.shared_bytes
            and 0 < len(packed) <= 4096
        ):
            raise KernelFault(f"beyond a card's launch limits: {launch}")
        if fault := self._library.host_launch(launch.blocks, launch.threads, launch.shared_bytes, packed, reverse):
            raise KernelFault(f"{fault.decode()} in {launch}")


_kernels: dict[tuple[Source, str], _HostKernel] = {}
_in_use: dict[tuple[Source, str], threading.Lock] = defaultdict(threading.Lock)


def _aligned_bytes(size: int) -> Array:
    """Return poisoned memory, aligned as the driver's is."""
    raw = np.full(size + 256, 0xFF, np.uint8)
    return raw[-raw.ctypes.data % 256 :][:size]


@dataclass(frozen=True)
class EmulatedArray:
    """Host memory that layers treat as a device array."""

    data: Array
    emulator: "Emulator"


@dataclass(frozen=True)
class Emulator:
    """With `reverse`, blocks and threads run from the last to the first."""

    reverse: bool = False
    limits: Limits = LIMITS

    def bind(self, plan: Plan, pool: Pool | None = None) -> BoundPlan:
        return functools.partial(self._run, plan)

    def _run(self, plan: Plan, addresses: tuple[int, ...], scalars: tuple[float, ...], stream: Any) -> None:
        scratch = [_aligned_bytes(size) for size in plan.scratch]
        values = (*addresses, *scalars, *(buffer.ctypes.data for buffer in scratch))
        values += tuple(scratch[0].ctypes.data + place for place in plan.places)
        for launch in plan.launches:
            key = launch.source, launch.kernel
            with _in_use[key]:
                if key not in _kernels:
                    _kernels[key] = _HostKernel(*key)
                _kernels[key].run(launch, values, self.limits, self.reverse)

    def upload(self, host: Array) -> EmulatedArray:
        data = _aligned_bytes(host.nbytes).view(host.dtype).reshape(host.shape)
        data[...] = host
        return EmulatedArray(data, self)

    def download(self, array: EmulatedArray) -> Array:
        return array.data.copy()

    def window(self, array: EmulatedArray, start: int, shape: Shape) -> EmulatedArray:
        return EmulatedArray(array.data.reshape(-1)[start : start + prod(shape)].reshape(shape), self)


class _EmulatedArrays(DeviceLibrary):
    def accepts(self, kind: type) -> bool:
        return kind is EmulatedArray

    def view(self, array: EmulatedArray, owner: str, name: str) -> View:
        data = array.data
        return self.describe(data.shape, data.dtype, array.emulator, data.ctypes.data, owner, name)

    def to_host(self, array: EmulatedArray) -> Array:
        return array.data

    def default_runner(self) -> Emulator:
        return Emulator()

    def empty(self, runner: Emulator, shape: Shape, dtype: DType) -> EmulatedArray:
        return EmulatedArray(_aligned_bytes(prod(shape) * dtype.itemsize).view(dtype).reshape(shape), runner)
