"""The seam between layers and array libraries. To support another library, subclass `DeviceLibrary`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.plan import VECTOR_BYTES, Limits, Plan

BoundPlan = Callable[[tuple[int, ...], tuple[float, ...], Any], None]
"""Queues a plan, given the addresses and scalars that its slots refer to, and a stream."""


class Runner(Protocol):
    """Somewhere that plans run: a CUDA context, or the host emulator."""

    @property
    def limits(self) -> Limits: ...

    def bind(self, plan: Plan) -> BoundPlan: ...


class Form(NamedTuple):
    """All that checks and plans may know of an array. Calls on arrays of equal forms are checked only once."""

    shape: Shape
    dtype: DType
    library: "DeviceLibrary | None" = None  # None for a NumPy array
    runner: Runner | None = None  # also None for an empty device array, which belongs nowhere
    alignment: int = VECTOR_BYTES


class View(NamedTuple):
    """An array as a layer sees it: the NumPy array itself, or a range of device memory and the stream that uses it."""

    form: Form
    host: Any = None
    address: int = 0
    end: int = 0
    stream: Any = None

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

    def __init_subclass__(cls) -> None:
        cls.instance = cls()
        DeviceLibrary.known.append(cls.instance)

    @abstractmethod
    def accepts(self, kind: type) -> bool:
        """Whether `kind` is this library's array type. This must not import the library."""

    @abstractmethod
    def view(self, array: Any, owner: str, name: str) -> View:
        """Describe `array`, or raise an error about argument `name` of `owner` if kernels cannot use it."""

    @abstractmethod
    def default_runner(self) -> Runner:
        """Return where a call runs if all its arrays are empty."""

    @abstractmethod
    def empty(self, runner: Any, shape: Shape, dtype: DType) -> Any:
        """Allocate a result, aligned to VECTOR_BYTES."""

    @abstractmethod
    def to_host(self, array: Any) -> Array:
        """Wait for a result, and return a copy of it."""

    def describe(self, shape: Shape, dtype: DType, runner: Runner | None, address: int, size: int) -> View:
        bits = address | VECTOR_BYTES
        return View(Form(shape, dtype, self, runner, bits & -bits), None, address, address + size)


_libraries: dict[type, DeviceLibrary] = {}


def device_library(array: Any) -> DeviceLibrary | None:
    kind = type(array)
    if kind not in _libraries:
        library = next((library for library in DeviceLibrary.known if library.accepts(kind)), None)
        if library is None:
            return None
        _libraries[kind] = library
    return _libraries[kind]


def view(array: Any, owner: str, name: str) -> View:
    """Describe argument `name` of `owner`. A `View` stands for itself, which lets adapters pass what they wrap."""
    library = _libraries.get(type(array))
    if library is None:
        if isinstance(array, View):
            return array
        if isinstance(array, np.ndarray):
            return View(Form(array.shape, array.dtype), np.asarray(array))
        library = device_library(array)
    if library is None:
        raise TypeError(f"{owner}: {name} is a {type(array).__name__}, but must be a NumPy array or a GPUArray")
    return library.view(array, owner, name)


def common_runner(forms: Iterable[Form], owner: str) -> Any:
    """Return the runner that the arrays share, or None if they are all empty."""
    runners = {form.runner for form in forms} - {None}
    if len(runners) > 1:
        places = " and ".join(sorted(map(str, runners)))
        raise ValueError(f"{owner}: the arrays are in {places}, but must all be in one. Copy them to one of these")
    return next(iter(runners), None)
