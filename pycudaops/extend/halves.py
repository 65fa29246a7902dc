"""Runs a batch of a new length without planning for it, since planning takes many times as long as a small call.

The plan for a round number of samples runs twice: on the first samples, and on the last. Where the two overlap, the
second writes the same values again.
"""

import operator
from collections.abc import Callable, Sequence
from math import gcd, prod
from typing import Any

from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.core.spec import ArraySpec
from pycudaops.runtime.arrays.base import Traits, traits_of
from pycudaops.runtime.device import BoundPlan, Streams

_LARGEST = 2**24  # elements. Beyond this, planning is hidden behind the kernels of the call before.
_ROUNDING = 2**20  # elements. This many more take about as long as a launch.
_SIGHTINGS = 8  # A length that comes more often gets its own plan, which would have paid for itself by then.
_KEPT_LENGTHS = 4096


def half_of(count: int, sample_size: int) -> int:
    """Return one of a few lengths, each at least half of `count` and at most all of it."""
    bits = count.bit_length()
    step = 1 << min(bits - 1, max(bits - 4, (_ROUNDING // sample_size).bit_length() - 1, 0))
    return -(-count // (2 * step)) * step


class Halves:
    """For inputs like `x` but for their first axis. `bind` plans for the traits of an input and its results."""

    def __init__(
        self, x: Traits, results: Sequence[ArraySpec], bind: Callable[[tuple[Traits, ...]], BoundPlan | None]
    ) -> None:
        self.results = [(each.shape[1:], each.dtype) for each in results]  # one sample of each
        self._x, self._bind, self._sample_size = x, bind, prod(x.shape[1:])
        self._samples = [(x.shape[1:], x.dtype), *self.results]
        self._sample_bytes = [prod(shape) * dtype.itemsize for shape, dtype in self._samples]
        self._sightings: dict[int, int] = {}
        self._queues: dict[int, BoundPlan | None] = {}

    def queue(self, count: int) -> BoundPlan | None:
        """Return what runs `count` samples, unless they are better off with a plan of their own."""
        if len(self._sightings) >= _KEPT_LENGTHS:
            self._sightings.clear()
        seen = self._sightings[count] = self._sightings.get(count, 0) + 1
        if seen > _SIGHTINGS or not 0 < count * self._sample_size <= _LARGEST:
            return None
        length = half_of(count, self._sample_size)
        queue = self._queues.get(length) or self._plan(length)
        if queue is None or length == count:
            return queue
        offsets = [(count - length) * each for each in self._sample_bytes]

        def queue_both(values: tuple[Any, ...], streams: Streams) -> None:
            queue(values, streams)
            queue((*map(operator.add, offsets, values), *values[len(offsets) :]), streams)

        return queue_both

    def start_over(self, count: int) -> None:
        """Call this when `count` gets its own plan, which may be dropped again."""
        self._sightings.pop(count, None)

    def _plan(self, length: int) -> BoundPlan | None:
        x = self._x
        # The second half starts at any sample, so it is aligned only as each of them is.
        alignments = map(gcd, [x.alignment, *[VECTOR_BYTES] * len(self.results)], self._sample_bytes)
        halves = (
            traits_of((length, *shape), dtype, x.library, x.device, alignment)
            for (shape, dtype), alignment in zip(self._samples, alignments, strict=True)
        )
        queue = self._queues[length] = self._bind(tuple(halves))
        return queue
