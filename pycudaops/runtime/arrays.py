"""The seam between layers and array libraries. To support another library, subclass `DeviceLibrary`."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.plan import VECTOR_BYTES, Limits, Plan

BoundPlan = Callable[[tuple[int, ...], tuple[float, ...], Any], None]
"""Queues a plan, given the addresses and scalars that its slots refer to, and a `View.stream`."""

Pool = Callable[[Any, int], tuple[object, int]]
"""Lends scratch space, given a runner and a size. It returns what keeps the memory, and its address."""


class Runner(Protocol):
    """Somewhere that plans run: a CUDA context, or the host emulator."""

    @property
    def limits(self) -> Limits: ...

    def bind(self, plan: Plan, pool: Pool | None = None) -> BoundPlan: ...


class Form(NamedTuple):
    """All that checks and plans may know of an array. Calls on arrays of equal forms are checked only once."""

    shape: Shape
    dtype: DType
    library: "DeviceLibrary | None" = None  # None on the host
    runner: Runner | None = None  # also None for an empty device array, which belongs nowhere
    alignment: int = VECTOR_BYTES
    writable: bool = True  # Not set for a NumPy array, since asking a broadcast one warns.


class View(NamedTuple):
    """An array as a layer sees it: the NumPy array itself, or a range of device memory and the stream that uses it."""

    form: Form
    host: Any = None
    address: int = 0
    end: int = 0
    stream: Any = None  # None for the default one, PyCUDA's `Stream`, or a tuple of the handles of foreign ones
    host_empty: Callable[[Shape, DType], Any] = np.empty  # allocates a result of the kind of a host array

    def overlaps(self, other: "View") -> bool:
        """Whether two arrays, both on the host or both on a device, share any memory."""
        if self.form.library is None:
            return np.shares_memory(self.host, other.host)
        return max(self.address, other.address) < min(self.end, other.end)

    def coincides(self, other: "View") -> bool:
        """Whether two arrays of one shape and type have each element in the same place."""
        if self.form.library is None:
            return bool(self.host.__array_interface__ == other.host.__array_interface__)
        return self.address == other.address


class DeviceLibrary(ABC):
    """One kind of device array. Defining a subclass is what makes layers accept that kind."""

    known: ClassVar[list["DeviceLibrary"]] = []
    instance: ClassVar[Any]
    fallback: ClassVar["DeviceLibrary"]  # for any other array that has `__cuda_array_interface__`

    scratch: Any = None
    """A `Pool` that is ordered by the library's current stream. Without one, the runner keeps scratch space."""

    def __init_subclass__(cls) -> None:
        cls.instance = cls()
        DeviceLibrary.known.append(cls.instance)

    @abstractmethod
    def accepts(self, kind: type) -> bool:
        """Whether `kind` is this library's array type. This must not import the library."""

    @abstractmethod
    def view(self, array: Any, owner: str, name: str) -> View:
        """Describe `array`, or raise an error about argument `name` of `owner` if kernels cannot use it."""

    def view_output(self, array: Any, owner: str, name: str) -> View:
        """The same, for an array that is about to be written."""
        return self.view(array, owner, name)

    def on_device(self, array: Any) -> bool:
        return True

    def default_runner(self) -> Runner:
        """Return where a call runs if all its arrays are empty. Only a library whose views can lack one needs this."""
        raise NotImplementedError

    @abstractmethod
    def empty(self, runner: Any, shape: Shape, dtype: DType) -> Any:
        """Allocate a result, aligned to VECTOR_BYTES."""

    @abstractmethod
    def to_host(self, array: Any) -> Array:
        """Wait for a result, and return a copy of it."""

    def describe(self, shape: Shape, dtype: DType, runner: Runner | None, address: int, owner: str, name: str) -> View:
        if address % dtype.alignment:
            raise ValueError(f"{owner}: {name} starts at {address:#x}, but must be aligned to {dtype.alignment} bytes")
        bits, end = address | VECTOR_BYTES, address + prod(shape) * dtype.itemsize
        return View(Form(shape, dtype, self, runner, bits & -bits), None, address, end)


def is_kind_of(kind: type, module: str, name: str) -> bool:
    """Whether `kind` derives from a library's class. The library may be absent, or half imported by another thread."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


def is_contiguous(shape: Shape, strides: Sequence[int], itemsize: int) -> bool:
    """Whether strides in bytes are C's. That of an axis of length 1 does not count."""
    return 0 in shape or all(shape[i] == 1 or strides[i] == itemsize * prod(shape[i + 1 :]) for i in range(len(shape)))


def strided_error(owner: str, name: str, shape: Shape, strides: Sequence[int], copy: str) -> ValueError:
    return ValueError(
        f"{owner}: {name} has shape {shape} and strides {strides}, but must be C-contiguous. "
        f"Copy it first, for example with {copy}"
    )


_libraries: dict[type, DeviceLibrary] = {}


def _library_of(array: Any) -> DeviceLibrary | None:
    kind = type(array)
    if kind not in _libraries:
        if isinstance(array, View | np.ndarray):
            return None
        library = next((library for library in DeviceLibrary.known if library.accepts(kind)), None)
        if library is None:
            return DeviceLibrary.fallback if hasattr(array, "__cuda_array_interface__") else None
        _libraries[kind] = library
    return _libraries[kind]


def on_device(array: Any) -> bool:
    library = _library_of(array)
    return library is not None and library.on_device(array)


def view(array: Any, owner: str, name: str) -> View:
    """Describe argument `name` of `owner`. A `View` stands for itself, which lets adapters pass what they wrap."""
    library = _libraries.get(type(array))
    if library is None:
        if isinstance(array, View):
            return array
        if isinstance(array, np.ndarray):
            return View(Form(array.shape, array.dtype), np.asarray(array))
        library = _library_of(array)
    if library is None:
        raise TypeError(
            f"{owner}: {name} is a {type(array).__name__}, but must be a NumPy array, a GPUArray, a PyTorch tensor, or "
            "an array with __cuda_array_interface__"
        )
    return library.view(array, owner, name)


def view_output(array: Any, owner: str, name: str) -> View:
    """Describe an array that is about to be written."""
    library = _libraries.get(type(array)) or _library_of(array)
    return view(array, owner, name) if library is None else library.view_output(array, owner, name)


def common_stream(views: Sequence[View]) -> Any:
    """Return the stream that the arrays share. If they have several, the work is ordered with them all."""
    stream = views[0].stream
    for found in views:
        if found.stream != stream:
            each = (s[0] if type(s) is tuple else getattr(s, "handle", 0) for s in (other.stream for other in views))
            return tuple(dict.fromkeys(each))
    return stream


def common_runner(forms: Iterable[Form], owner: str) -> Any:
    """Return the runner that the arrays share, or None if they are all empty."""
    runners = {form.runner for form in forms} - {None}
    if len(runners) > 1:
        places = " and ".join(sorted(map(str, runners)))
        raise ValueError(f"{owner}: the arrays are in {places}, but must all be in one. Copy them to one of these")
    return next(iter(runners), None)
