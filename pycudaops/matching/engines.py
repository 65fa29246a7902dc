"""Where the matcher runs: the same operators on the host and on a device, in different types and memory."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core import memory
from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Op
from pycudaops.extend.interface import infer_results
from pycudaops.extend.planner import bytes_needed
from pycudaops.images.pictures import Picture
from pycudaops.matching import sweep
from pycudaops.matching.correlation import Correlate
from pycudaops.matching.descriptors import DEPTH, PackDescriptors, unit_length
from pycudaops.matching.level_0 import PRODUCT_ELEMENTS
from pycudaops.matching.levels import level_0_shape, levels_above
from pycudaops.matching.pipeline import MatchImages
from pycudaops.runtime.arrays.base import View
from pycudaops.runtime.device import Device


class Bests(NamedTuple):
    """The results of `Correlate`, or of `MatchPixels`."""

    level_0: Shape
    scores: Array
    pairs: Array
    mutual: Array
    still: Array | None = None

    @property
    def records(self) -> Array:
        """`x1 y1 x2 y2 score` for each patch, and then for each block."""
        return self._read(self.scores, np.maximum(self.pairs, 0))

    @property
    def matches(self) -> Array:
        kept = np.flatnonzero(self.mutual)
        return self._read(self.scores.take(kept), self.pairs.take(kept))

    def _read(self, scores: Array, pairs: Array) -> Array:
        # NumPy divides by one number many times as fast as it takes a remainder, or unravels an index.
        _, across, rows, columns = self.level_0
        line = pairs // columns
        patch = line // rows
        i = patch // across
        fields = 4 * (patch - i * across) + 2, 4 * i + 2, pairs - line * columns, line - patch * rows, scores
        return np.stack(fields, dtype=np.float32).T  # Work on whole columns is faster in this order.


class Engine(ABC):
    """Any number of threads may use it at once."""

    memory: str  # what errors call it

    def __init__(self, half: bool) -> None:
        self._correlate = Correlate()
        self._match_op = lru_cache(maxsize=16)(partial(MatchImages, half=half))  # An op keeps its plans.

    def match_images(self, a: Picture, b: Picture, downscale: int, max_motion: float | None) -> Bests:
        op = self._match_op(downscale, max_motion=max_motion)
        results = self._match_images(op, a.pixels, b.pixels, a_gain=a.gain, b_gain=b.gain)
        return Bests(level_0_shape(a.pixels.shape, b.pixels.shape, downscale), *results)

    def match_descriptors(self, d1: View, d2: View) -> Bests:
        return Bests((*d1.traits.shape[:2], *d2.traits.shape[:2]), *self._match_descriptors(d1, d2))

    @abstractmethod
    def _match_images(self, op: Op, a: Array, b: Array, **gains: float) -> Sequence[Array]: ...

    @abstractmethod
    def _match_descriptors(self, d1: View, d2: View) -> Sequence[Array]: ...

    @abstractmethod
    def bytes_for_images(self, a: Shape, b: Shape, downscale: int) -> int:
        """Return the peak for images of these rows and columns."""

    @abstractmethod
    def bytes_for_descriptors(self, d1: ArraySpec, d2: ArraySpec) -> int: ...

    @abstractmethod
    def bytes_free(self) -> int: ...


class HostEngine(Engine):
    memory = "memory"

    def __init__(self) -> None:
        super().__init__(half=False)

    def _match_images(self, op: Op, a: Array, b: Array, **gains: float) -> Any:
        return op(a, b, **gains)

    def _match_descriptors(self, d1: View, d2: View) -> Any:
        return self._correlate(unit_length(d1.data), unit_length(d2.data))

    def _pyramid_bytes(self, level_0: Shape, depth: int) -> int:
        # The peak is while level 1 is made: it, level 0's values, a byte for each of those, and a row's temporaries.
        upper = levels_above(level_0)[0].upper
        return 9 * prod(upper) + 64 * prod(upper[1:]) + 8 * PRODUCT_ELEMENTS + 8 * depth * prod(level_0[2:])

    def bytes_for_images(self, a: Shape, b: Shape, downscale: int) -> int:
        return max(self._pyramid_bytes(level_0_shape(a, b, downscale), DEPTH), 48 * prod(a), 48 * prod(b))

    def bytes_for_descriptors(self, d1: ArraySpec, d2: ArraySpec) -> int:
        return self._pyramid_bytes((*d1.shape[:2], *d2.shape[:2]), depth=d1.shape[2])

    def bytes_free(self) -> int:
        return memory.available_bytes()


_planned_bytes = lru_cache(maxsize=1024)(bytes_needed)
_result_specs = lru_cache(maxsize=1024)(infer_results)


class DeviceEngine(Engine):
    """Allocating takes milliseconds, so the arrays of a run are kept for the next, and let go with the engine."""

    memory = "GPU memory"

    def __init__(self, device: Device) -> None:
        super().__init__(half=True)
        self._device, self._pack = device, PackDescriptors()
        self._lock = threading.Lock()
        self._kept: dict[str, tuple[ArraySpec, Any]] = {}
        weakref.finalize(self, device.release_memory)

    def _array(self, role: str, spec: ArraySpec) -> Any:
        """Return an array that lasts until the next one for that `role`."""
        if role not in self._kept or self._kept[role][0] != spec:
            self._kept.pop(role, None)
            self._kept[role] = spec, self._device.allocate(spec.shape, spec.dtype)
        return self._kept[role][1]

    def _run(self, op: Op, **scalars: float) -> list[Array]:
        """Run `op` on the arrays that are kept as "a" and "b", and fetch its results."""
        specs, arrays = zip(self._kept["a"], self._kept["b"], strict=True)
        outs = tuple(map(self._array, op.results, _result_specs(op, specs)))
        return list(map(self._device.download, op(*arrays, out=outs, **scalars)))

    def _match_images(self, op: Op, a: Array, b: Array, **gains: float) -> list[Array]:
        with self._lock:
            for role, image in (("a", a), ("b", b)):
                self._device.upload(image, out=self._array(role, ArraySpec(image.shape, image.dtype)))
            return self._run(op, **gains)

    def _match_descriptors(self, d1: View, d2: View) -> list[Array]:
        with self._lock:
            for role, given in (("a", d1), ("b", d2)):
                # The packed copy is ours, whichever library's the descriptors are, and is ordered after their stream.
                packed = self._array(role, self._pack.infer(ArraySpec(given.traits.shape, given.traits.dtype)))
                self._pack(self._device.upload(given.data) if given.traits.library.on_host else given, out=packed)
            return self._run(self._correlate)

    def bytes_for_images(self, a: Shape, b: Shape, downscale: int) -> int:
        largest = tuple(ArraySpec((*sides, 3), np.float32) for sides in (a, b))
        return _planned_bytes(MatchImages(downscale, half=True), largest, self._device.limits)

    def bytes_for_descriptors(self, d1: ArraySpec, d2: ArraySpec) -> int:
        if (depth := d1.shape[2]) > (deepest := sweep.deepest(self._device.limits)):
            raise ValueError(f"Matcher: the descriptors have length {depth}, but must be at most {deepest} on this GPU")
        return _planned_bytes(self._correlate, (self._pack.infer(d1), self._pack.infer(d2)), self._device.limits)

    def bytes_free(self) -> int:
        return self._device.free_bytes() + sum(spec.nbytes for spec, _ in list(self._kept.values()))
