"""The whole method as ops: in one step for a pair, and in two for a clip, whose frames are described once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.extend import ArraySpec, Pipeline, Stages
from pycudaops.extend.stages import TracedStages
from pycudaops.flow.levels import as_batch
from pycudaops.flow.method import QUALITIES, Description, Method
from pycudaops.flow.overlap import WriteMotion


@dataclass(frozen=True)
class _ForImages(Pipeline):
    """`shape` is that of the caller's images, which have been checked."""

    shape: Shape
    planar: bool
    quality: str
    detect_cuts: bool

    @cached_property
    def _method(self) -> Method:
        _, rows, columns, _ = as_batch(self.shape, self.planar)
        return Method(rows, columns, QUALITIES[self.quality])

    def _describe(self, run: Stages, images: Any) -> Description:
        return self._method.describe(run, images, self.planar)

    def _compare(self, run: Stages, a: Description, b: Description) -> Any:
        return self._method.compare(run, a, b, write=WriteMotion(self.shape[:-3], self.planar, self.detect_cuts))


@dataclass(frozen=True)
class Estimate(_ForImages):
    results = WriteMotion.results

    def stages(self, run: Stages, a: Any, b: Any) -> Any:
        return self._compare(run, self._describe(run, a), self._describe(run, b))


@dataclass(frozen=True)
class DescribeFrame(_ForImages):
    """Gives all that is worked out from one frame alone, packed in one array of bytes."""

    def stages(self, run: Stages, frame: Any) -> Any:
        return run.pack(list(self._describe(run, frame).values()))


@dataclass(frozen=True)
class CompareFrames(_ForImages):
    """Takes two results of `DescribeFrame` to those of `Estimate`."""

    results = WriteMotion.results

    @cached_property
    def _parts(self) -> Description:
        """The specs of the arrays in a pack, which do not depend on the type of the images."""
        run = TracedStages()
        return self._describe(run, run.input(ArraySpec(self.shape, np.uint8), "frame"))

    def stages(self, run: Stages, a: Any, b: Any) -> Any:
        specs = list(self._parts.values())
        first, second = (dict(zip(self._parts, run.unpack(packed, specs), strict=True)) for packed in (a, b))
        return self._compare(run, first, second)
