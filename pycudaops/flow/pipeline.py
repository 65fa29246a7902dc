"""The whole method as operators: in one step for a pair, and in two for a clip, whose frames are described once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, round_up
from pycudaops.flow import stages
from pycudaops.flow.levels import as_batch
from pycudaops.flow.method import QUALITIES, Method
from pycudaops.flow.overlap import WriteMotion
from pycudaops.flow.stages import Run, run_on_host


@dataclass(frozen=True)
class _ForImages(Op):
    """`shape` is that of the caller's images, which have been checked."""

    shape: Shape
    planar: bool
    quality: str
    detect_cuts: bool

    @cached_property
    def _method(self) -> Method:
        _, rows, columns, _ = as_batch(self.shape, self.planar)
        return Method(rows, columns, QUALITIES[self.quality])

    @property
    def _write(self) -> WriteMotion:
        return WriteMotion(self.shape[:-3], self.planar, self.detect_cuts)

    @cached_property
    def _parts(self) -> dict[tuple[str, int], ArraySpec]:
        """The arrays of a described frame."""
        frame: dict[tuple[str, int], ArraySpec] = {}

        def describe(run: Run, images: ArraySpec) -> Sequence[ArraySpec]:
            frame.update(self._method.describe(run, images, self.planar))
            return ()

        stages.specs_of(describe, ArraySpec(self.shape, np.uint8))
        return frame

    @property
    def _offsets(self) -> list[int]:
        """Where each of those starts in one array of bytes, and then its end."""
        return [0, *accumulate(round_up(spec.nbytes, stages.ALIGNMENT) for spec in self._parts.values())]

    def _unpack(self, packed: Any) -> list[Any]:
        places = zip(self._offsets, self._parts.values(), strict=False)
        if isinstance(packed, Buffer):
            return [stages.part_of(packed, start, spec) for start, spec in places]
        return [packed[start : start + spec.nbytes].view(spec.dtype).reshape(spec.shape) for start, spec in places]


@dataclass(frozen=True)
class Estimate(_ForImages):
    results = WriteMotion.results

    def _stages(self, run: Run, a: Any, b: Any) -> Any:
        first, second = (self._method.describe(run, images, self.planar) for images in (a, b))
        return self._method.compare(run, first, second, write=self._write)

    def infer(self, a: ArraySpec, b: ArraySpec) -> tuple[ArraySpec, ...]:
        return stages.specs_of(self._stages, a, b)

    def reference(self, a: Array, b: Array) -> Any:
        return self._stages(run_on_host, a, b)

    def plan(self, p: Planner, a: Buffer, b: Buffer, *results: Buffer) -> None:
        stages.add_to_plan(p, self._stages, (a, b), results)


@dataclass(frozen=True)
class DescribeFrame(_ForImages):
    """Gives all that is worked out from one frame alone, packed in one array of bytes."""

    def _stages(self, run: Run, images: Any) -> list[Any]:
        return list(self._method.describe(run, images, self.planar).values())

    def infer(self, frame: ArraySpec) -> ArraySpec:
        return ArraySpec((self._offsets[-1],), np.uint8)

    def reference(self, frame: Array) -> Array:
        packed = np.zeros(self._offsets[-1], np.uint8)
        for part, values in zip(self._unpack(packed), self._stages(run_on_host, frame), strict=True):
            part[...] = values
        return packed

    def plan(self, p: Planner, frame: Buffer, packed: Buffer) -> None:
        stages.add_to_plan(p, self._stages, (frame,), self._unpack(packed))


@dataclass(frozen=True)
class CompareFrames(_ForImages):
    """Takes two results of `DescribeFrame` to those of `Estimate`."""

    results = WriteMotion.results

    def _stages(self, run: Run, *parts: Any) -> Any:
        a, b = (dict(zip(self._parts, parts[first:], strict=False)) for first in (0, len(self._parts)))
        return self._method.compare(run, a, b, write=self._write)

    def infer(self, a: ArraySpec, b: ArraySpec) -> tuple[ArraySpec, ...]:
        return stages.specs_of(self._stages, *self._parts.values(), *self._parts.values())

    def reference(self, a: Array, b: Array) -> Any:
        return self._stages(run_on_host, *self._unpack(a), *self._unpack(b))

    def plan(self, p: Planner, a: Buffer, b: Buffer, *results: Buffer) -> None:
        stages.add_to_plan(p, self._stages, [*self._unpack(a), *self._unpack(b)], results)
