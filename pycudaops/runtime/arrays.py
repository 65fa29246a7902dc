"""The seam between layers and array libraries. To support another library, subclass `DeviceLibrary`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from pycudaops.core.elements import DType, Shape
from pycudaops.core.plan import Limits, Plan


class View(NamedTuple):
    """What a layer knows of an array. `library` is None for a NumPy array, which has no address or stream."""

    array: Any
    shape: Shape
    dtype: DType
    library: "DeviceLibrary | None" = None
    address: int = 0
    nbytes: int = 0
    stream: Any = None


class Runner(Protocol):
    """Somewhere that plans run: a CUDA context, or the host emulator."""

    @property
    def limits(self) -> Limits: ...

    def run(self, plan: Plan, values: tuple[int | float, ...], stream: Any) -> None: ...


class DeviceLibrary(ABC):
    """One kind of device array. Defining a subclass with `array_name` is what makes layers accept that kind."""

    array_name: ClassVar[str]
    known: ClassVar[list["DeviceLibrary"]] = []

    def __init_subclass__(cls) -> None:
        if "array_name" in vars(cls):
            DeviceLibrary.known.append(cls())

    @abstractmethod
    def accepts(self, kind: type) -> bool:
        """Whether `kind` is this library's array type. This must not import the library."""

    @abstractmethod
    def view(self, array: Any, owner: str, name: str) -> View:
        """Describe `array`, or raise an error about argument `name` of `owner` if kernels cannot use it."""

    @abstractmethod
    def runner(self, views: Sequence[View], owner: str) -> Runner:
        """Return where a call on `views` runs."""

    @abstractmethod
    def empty(self, runner: Any, shape: Shape, dtype: DType) -> Any:
        """Allocate a result."""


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
            return View(array, array.shape, array.dtype)
        library = device_library(array)
    if library is None:
        raise TypeError(f"{owner}: {name} is a {type(array).__name__}, but must be a NumPy array or a GPUArray")
    return library.view(array, owner, name)


def overlap(a: View, b: View) -> bool:
    """Whether two arrays of the same side, host or device, share an element."""
    if a.library is None:
        return np.shares_memory(a.array, b.array)
    return a.address < b.address + b.nbytes and b.address < a.address + a.nbytes and a.nbytes > 0 < b.nbytes
