"""The seam between operators and array libraries. To support another, add a subclass of `ArrayLibrary` to the list.

None of these modules imports its library: an array of that kind shows that it is there.
"""

from typing import Any, cast

from pycudaops.core.elements import Array
from pycudaops.runtime.arrays.base import ArrayLibrary, Stream, View, Views
from pycudaops.runtime.arrays.cupy import CUPY
from pycudaops.runtime.arrays.exported import EXPORTED
from pycudaops.runtime.arrays.gpuarray import GPUARRAYS, PLAIN
from pycudaops.runtime.arrays.jax import JAX
from pycudaops.runtime.arrays.numpy import NUMPY
from pycudaops.runtime.arrays.torch import TENSORS
from pycudaops.runtime.gpu import Gpu

LIBRARIES: list[ArrayLibrary] = [Views(), NUMPY, GPUARRAYS, PLAIN, TENSORS, CUPY, JAX]


class _LibraryByType(dict[type, ArrayLibrary]):
    def __missing__(self, kind: type) -> ArrayLibrary:
        library = next((library for library in LIBRARIES if library.accepts(kind)), None)
        # Any object may export an interface, so the last resort looks at each one, and is not remembered.
        return EXPORTED if library is None else self.setdefault(kind, library)


library_of = _LibraryByType()


def view(array: Any, name: str) -> View:
    """Describe the argument `name`, or raise an error if kernels cannot use it."""
    return library_of[type(array)].view(array, name)


def current_stream(array: Any) -> Stream | None:
    """Keep this with an array that is kept for a later call, and give both to `as_left_on`."""
    return library_of[type(array)].current_stream(array)


def as_left_on(stream: Stream | None, array: Any, name: str) -> Any:
    """Return an array such that a call on it is ordered, both ways, with the `stream` that was current earlier."""
    now = stream and current_stream(array)
    if not (stream and now) or now[0] == stream[0]:
        return array
    found = view(array, name)
    context = cast(Gpu, found.traits.device).context
    # Work outside a graph capture cannot be tied to work inside it. Whoever launches the graph orders the two.
    if context.capture_of(now[0]) != context.capture_of(stream[0]):
        return array
    return found._replace(stream=stream[0], data=array)


def on_device(array: Any) -> bool:
    return library_of[type(array)].on_device(array)


def to_host(array: Any) -> Array:
    """Wait for an array of any library, and return its values."""
    return library_of[type(array)].to_host(array)
