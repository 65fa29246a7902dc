"""Where the matcher's stages run: they are the same layers on the CPU and on a GPU, in different types and memory."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.matching import correlation_plans
from pycudaops.matching.correlation import PRODUCT_ELEMENTS, Correlate
from pycudaops.matching.descriptors import CutPatches, DescribePixels, PackDescriptors, packed_depth
from pycudaops.matching.levels import levels_above
from pycudaops.runtime import gpuarrays
from pycudaops.runtime.arrays import view
from pycudaops.runtime.launcher import Launcher


class Bests(NamedTuple):
    records: Array  # `x1 y1 x2 y2 score` for each patch, and then for each block
    mutual: Array  # for each patch

    @property
    def matches(self) -> Array:
        return self.records.take(np.flatnonzero(self.mutual), axis=0)


class Engine(ABC):
    """Use it inside `with engine.active()`."""

    memory: str  # what errors call it

    def __init__(self, downscale: int, half: bool) -> None:
        self._describe, self._correlate = DescribePixels(downscale), Correlate()
        self._cuts = CutPatches(dense=False, half=half), CutPatches(dense=True, half=half)

    @abstractmethod
    def active(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def put(self, array: Array, out: Any = None) -> Any: ...

    @abstractmethod
    def _make(self, role: Hashable, stage: Callable[..., Any], *arrays: Any) -> Any:
        """Return `stage(*arrays)`. It may be overwritten by the next result that has the same `role`."""

    @abstractmethod
    def get(self, array: Any) -> Array: ...

    @abstractmethod
    def pack(self, descriptors: Any) -> Any:
        """Return a caller's descriptors, which are on this side, as `correlate` takes them."""

    @abstractmethod
    def bytes_needed(self, level_0: Shape, depth: int, pixels: int) -> int:
        """Return the peak for one run, whose larger image has `pixels`."""

    @abstractmethod
    def bytes_free(self) -> int: ...

    def describe(self, name: str, image: Array) -> Any:
        """The result lasts until the next image of that name."""
        return self._make((name, "pixels"), self._describe.fprop, self._make((name, "image"), self.put, image))

    def cut(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Return the descriptors of the patches of `a` and the positions of `b`, from their pixel descriptors."""
        return self._make("patches", self._cuts[0].fprop, a), self._make("positions", self._cuts[1].fprop, b)

    def correlate(self, patches: Any, positions: Any) -> Bests:
        scores, pairs, mutual = map(self.get, self._make("bests", self._correlate.fprop, patches, positions))
        i, j, y, x = np.unravel_index(pairs, (*patches.shape[:2], *positions.shape[:2]))
        return Bests(np.stack([4 * j + 2, 4 * i + 2, x, y, scores], axis=1, dtype=np.float32), mutual)


class Cpu(Engine):
    memory = "memory"

    def __init__(self, downscale: int) -> None:
        super().__init__(downscale, half=False)

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def put(self, array: Array, out: Any = None) -> Array:
        return array

    def _make(self, role: Hashable, stage: Callable[..., Any], *arrays: Any) -> Any:
        return stage(*arrays)

    def get(self, array: Array) -> Array:
        return array

    def pack(self, descriptors: Array) -> Array:
        return descriptors.astype(np.float32, copy=False)

    def bytes_needed(self, level_0: Shape, depth: int, pixels: int) -> int:
        # The peak is while level 1 is made: it, level 0's values, a byte for each of those, and a row's temporaries.
        upper = levels_above(level_0)[0].upper
        pyramid = 9 * prod(upper) + 64 * prod(upper[1:]) + 8 * PRODUCT_ELEMENTS
        return max(pyramid + 8 * depth * prod(level_0[2:]), 48 * pixels)

    def bytes_free(self) -> int:
        import psutil

        return int(psutil.virtual_memory().available)


class Gpu(Engine):
    """Allocating takes milliseconds, so each stage's memory is kept for the next call, and let go with the engine."""

    memory = "GPU memory"

    def __init__(self, downscale: int, launcher: Launcher) -> None:
        super().__init__(downscale, half=True)
        self._launcher, self._pack = launcher, PackDescriptors()
        self._lock = threading.Lock()
        self._kept: dict[Hashable, tuple[object, Any]] = {}
        weakref.finalize(self, launcher.release_scratch)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._lock, self._launcher.context.current():
            yield

    def put(self, array: Array, out: Any = None) -> Any:
        return gpuarrays.upload(array, out=out)

    def _make(self, role: Hashable, stage: Callable[..., Any], *arrays: Any) -> Any:
        forms = [(array.shape, array.dtype) for array in arrays]
        if role in self._kept and self._kept[role][0] == forms:
            return stage(*arrays, out=self._kept[role][1])
        self._kept.pop(role, None)
        self._kept[role] = forms, stage(*arrays)
        return self._kept[role][1]

    def get(self, array: Any) -> Array:
        return gpuarrays.download(array)

    def pack(self, descriptors: Any) -> Any:
        shape = view(descriptors, "Matcher", "descriptors").form.shape
        if (depth := shape[2]) > (deepest := correlation_plans.deepest(self._launcher.limits)):
            raise ValueError(f"Matcher: the descriptors have length {depth}, but must be at most {deepest} on this GPU")
        # The result is ours, whichever library's the descriptors are, and is ordered after their stream.
        packed = gpuarrays.allocate((*shape[:2], packed_depth(depth)), np.dtype(np.float16))
        return self._pack.fprop(descriptors, out=packed)

    def bytes_needed(self, level_0: Shape, depth: int, pixels: int) -> int:
        descriptors = (2 * packed_depth(depth) + 32) * (prod(level_0[:2]) + prod(level_0[2:])) + 512 * prod(level_0[:2])
        return max(correlation_plans.pyramid_bytes(level_0), 32 * pixels) + descriptors + 12 * pixels

    def bytes_free(self) -> int:
        kept = (result for _, result in self._kept.values() if not isinstance(result, tuple))
        return self._launcher.free_bytes() + sum(int(array.nbytes) for array in kept)
