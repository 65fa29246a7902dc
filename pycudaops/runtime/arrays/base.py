"""What every array library tells us about an array."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.runtime.device import Allocator, Device, Streams


@dataclass(eq=False, slots=True)
class Traits:
    """All that checks and plans may know of an array. Calls on arrays with the same traits are checked only once.

    Get them from `traits_of`. They are never changed, and compare by identity, which makes a warm call's lookup cheap.
    """

    shape: Shape
    dtype: DType
    library: "ArrayLibrary"
    device: Device | None = None  # None on the host, and for an empty array that belongs nowhere
    alignment: int = VECTOR_BYTES
    writable: bool = True  # Not set for a NumPy array, since asking a broadcast one warns.


traits_of: Callable[..., Traits] = lru_cache(maxsize=2**15)(Traits)


class View(NamedTuple):
    """An array as an operator sees it: a range of device memory and the stream that uses it, or a NumPy array."""

    traits: Traits
    address: int = 0
    end: int = 0
    stream: int | None = None  # 0 for the default one, and None for an array that needs no ordering
    data: Any = None  # the NumPy array, or what keeps borrowed memory


Stream = tuple[int, object]
"""A stream's handle, and what keeps it from being destroyed."""


class ArrayLibrary(ABC):
    """One kind of array."""

    on_host = False

    must_wait = False
    """Whether the library may reuse or read an array's memory on a stream that we cannot order. Calls then wait."""

    has_current_stream = False
    """Whether a new result is used on the stream of the call's first array. Otherwise it is on the default one."""

    scratch: Any = None
    """A `ScratchLender` that the library's current stream orders. Without one, the device keeps scratch space."""

    def accepts(self, kind: type) -> bool:
        """Whether `kind` is this library's array type."""
        return False

    @abstractmethod
    def view(self, array: Any, name: str) -> View: ...

    def view_output(self, array: Any, name: str) -> View:
        """The same as `view`, for an array that is about to be written."""
        return self.view(array, name)

    def on_device(self, array: Any) -> bool:
        return not self.on_host

    def current_stream(self, array: Any) -> Stream | None:
        """Return None if the array always has the same stream, whatever is current."""
        return None

    def default_device(self) -> Device:
        """Return where a call runs if all its arrays are empty. Only a library whose views can lack one needs this."""
        raise NotImplementedError

    def empty(self, shape: Shape, dtype: DType) -> Any:
        """Allocate a result on the host. Only a library that is `on_host` needs this."""
        raise NotImplementedError

    def allocator(self, device: Any, shape: Shape, dtype: DType) -> Allocator:
        """Return what makes a result on a device, aligned to VECTOR_BYTES."""
        allocate: Allocator = device.allocator(shape, dtype)
        return allocate

    def to_host(self, array: Any) -> Array:
        """Wait for an array, and return its values."""
        found = self.view(array, "the array")
        if found.traits.library.on_host:
            return np.asarray(found.data)
        return (found.traits.device or self.default_device()).read(
            found.address, found.traits.shape, found.traits.dtype
        )

    def describe(
        self,
        name: str,
        shape: Shape,
        dtype: DType,
        device: Device | None,
        address: int,
        stream: int = 0,
        writable: bool = True,
    ) -> View:
        if address % dtype.alignment:
            raise ValueError(f"{name} starts at {address:#x}, but must be aligned to {dtype.alignment} bytes")
        bits, end = address | VECTOR_BYTES, address + prod(shape) * dtype.itemsize
        return View(traits_of(shape, dtype, self, device, bits & -bits, writable), address, end, stream)


class Views(ArrayLibrary):
    """A `View` stands for itself, which lets adapters pass what they wrap."""

    def accepts(self, kind: type) -> bool:
        return kind is View

    def view(self, array: View, name: str) -> View:
        return array

    def on_device(self, array: View) -> bool:
        return not array.traits.library.on_host


def is_kind_of(kind: type, module: str, name: str) -> bool:
    """Whether `kind` derives from a library's class. The library may be absent, or half imported by another thread."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def is_contiguous(shape: Shape, strides: Sequence[int], itemsize: int) -> bool:
    """Whether strides in bytes are C's. That of an axis of length 1 does not count."""
    return 0 in shape or all(shape[i] == 1 or strides[i] == itemsize * prod(shape[i + 1 :]) for i in range(len(shape)))


def strided_error(name: str, shape: Shape, strides: Sequence[int], copy: str) -> ValueError:
    return ValueError(
        f"{name} has shape {shape} and strides {strides}, but must be C-contiguous. "
        f"Copy it first, for example with {copy}"
    )


def distinct_streams(streams: Iterable[int | None]) -> Streams:
    """Return the streams of a call, given that of each array."""
    return tuple(stream for stream in dict.fromkeys(streams) if stream is not None) or (0,)


def common_device(traits: Iterable[Traits]) -> Any:
    """Return the device that the arrays share, or None if they are all empty."""
    devices = {each.device for each in traits} - {None}
    if len(devices) > 1:
        places = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"the arrays are in {places}, but must all be in one. Copy them to one of these")
    return next(iter(devices), None)
