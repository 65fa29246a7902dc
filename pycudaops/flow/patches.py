"""The patches of the seeds of one level, and what it costs to move them. Seed (y, x) sits on pixel (2y, 2x).

Costs and weights are integers, so that every device and NumPy choose alike. `a` and `b` are descriptors.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.source import Source
from pycudaops.extend import Buffer, Planner
from pycudaops.flow import grid
from pycudaops.flow.describe import BORDER

# A sample costs this for each bit of the census that differs, and 1 for each step of an orientation. A patch costs 16
# times the weighted mean of its samples, which is about UNRELATED between unrelated patches.
_CENSUS = 30
UNRELATED = 13920
OUTSIDE = 2 * UNRELATED
_LIKENESS = 180  # the sum of differences in colour from a patch's centre at which a sample has no weight
_SHEAR = BORDER - 5  # the most pixels by which a sample moves

_WARPS, _BLOCKS = 4, 2  # The second is for each multiprocessor, whose registers the patches fill.
_MACROS = {
    "BORDER": BORDER,
    "CENSUS": _CENSUS,
    "UNRELATED": UNRELATED,
    "OUTSIDE": OUTSIDE,
    "LIKENESS": _LIKENESS,
    "SHEAR": _SHEAR,
    "THREADS": 32 * _WARPS,
    "BLOCKS": _BLOCKS,
}

_ROWS, _COLUMNS = np.mgrid[-2:3, -2:3].reshape(2, 25, 1).astype(np.int32)
_DY, _DX = 2 * _ROWS + np.fmod(_COLUMNS, 2), 2 * _COLUMNS - np.fmod(_ROWS, 2)


def byte_distance(a: Array, b: Array) -> Array:
    """Return the sum of absolute differences between the bytes of each pair of words."""
    first, second, word = a.view(np.uint8), b.view(np.uint8), a.dtype.type
    apart, ones = (np.maximum(first, second) - np.minimum(first, second)).view(word), np.iinfo(word).max // 0xFFFF
    halves = (apart & word(0xFF * ones)) + (apart >> 8 & word(0xFF * ones))
    return np.asarray(halves * word(ones) >> 8 * a.itemsize - 16, np.uint32)


class Frame:
    """One image's descriptors, with each kind apart and flat."""

    def __init__(self, described: Array) -> None:
        self.pitch = described.shape[1]
        self.rows, self.columns = len(described) - 2 * BORDER, self.pitch - 2 * BORDER
        self.census, self.colours = described[..., 0].flatten(), described[..., 3].flatten()
        self.orientations = described[..., 1:3].copy().view(np.uint64).ravel()

    def places(self, y: Array, x: Array) -> Array:
        return np.asarray((y + BORDER) * self.pitch + x + BORDER)

    def has(self, y: Array, x: Array, margin: int = 0) -> Array:
        return np.asarray((y >= margin) & (y < self.rows - margin) & (x >= margin) & (x < self.columns - margin))

    def sample_costs(self, census: Array, orientations: Array, places: Array) -> Array:
        costs = byte_distance(orientations, self.orientations.take(places))
        costs += np.bitwise_count(census ^ self.census.take(places)) * np.uint32(_CENSUS)
        return costs


class Patches:
    """The patches of some seeds of one image. `Patch` in cuda/flow/patch.cuh describes one."""

    def __init__(self, own: Frame, other: Frame, y: Array, x: Array, slopes: Array) -> None:
        self.y, self.x, self.other = y, x, other
        places = own.places(2 * y, 2 * x) + (_DY * own.pitch + _DX)
        colours = own.colours.take(places)
        likeness = _LIKENESS - np.minimum(byte_distance(colours, colours[12:13]), _LIKENESS)
        weights, dy, dx = np.square(np.square(likeness)) >> 23, _DY.astype(np.float32), _DX.astype(np.float32)
        across, down = (grid.nearest((slopes[n] * dx + slopes[n + 1] * dy).clip(-_SHEAR, _SHEAR)) for n in (0, 2))
        sheared = places + (down * own.pitch + across)
        self._samples = own.census.take(places), own.orientations.take(places), weights, sheared
        self._total = weights.sum(axis=0, dtype=np.uint32)

    def cost(self, motion: Array, wanted: Array | bool = True) -> Array:
        """`motion` is u and v for each seed. A seed that is not `wanted` gets OUTSIDE, as one that lands there does."""
        u, v = motion
        counts = self.other.has(2 * self.y + v, 2 * self.x + u) & wanted
        # Picking seeds out takes about half as long as working on them.
        some: Any = np.flatnonzero(counts) if counts.mean() < 0.6 else slice(None)
        census, orientations, weights, places = (
            each if isinstance(some, slice) else each.take(some, axis=1) for each in self._samples
        )
        costs = self.other.sample_costs(census, orientations, places + (counts * (v * self.other.pitch + u))[some])
        sums = np.zeros_like(self._total)
        sums[some] = (costs * weights).sum(axis=0, dtype=np.uint32)
        return np.where(counts, 16 * sums // self._total, OUTSIDE).astype(np.int32)


def frames_of(a: Array, b: Array) -> list[tuple[Frame, Frame]]:
    """Return the frames that motion starts and ends in, for each item of an array about motion."""
    forward = list(zip(map(Frame, a), map(Frame, b), strict=True))
    return forward + [(second, first) for first, second in forward]


def patches_of(a: Array, b: Array, priors: Array) -> Iterator[tuple[grid.Some, Patches]]:
    frames = frames_of(a, b)
    for image, y, x in grid.few_at_a_time(priors.shape):
        yield (image, y, x), Patches(*frames[image], y, x, slopes=grid.channels(priors[image, y, x, 2:6]))


def source(p: Planner, name: str, macros: Mapping[str, Any]) -> Source:
    """Return one of the files that include cuda/flow/patch.cuh."""
    return grid.source(p, name, {**_MACROS, **macros})


def launch(p: Planner, code: Source, kernel: str, over: Shape, a: Buffer, b: Buffer, /, **arguments: Any) -> None:
    frames = {"a": a, "b": b, "size": {name: side - 2 * BORDER for name, side in grid.size(a.shape).items()}}
    grid.launch(p, code, kernel, over, warps=_WARPS, frames=frames, **arguments)
