"""The whole method as ops: in one step for a pair, and in two for a clip, whose frames are described once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.extend import ArraySpec, Pipeline, Stages
from pycudaops.extend.stages import TracedStages
from pycudaops.flow.align import AlignFrame, UndoAlignment
from pycudaops.flow.guess import FitGuess, SpreadGuess
from pycudaops.flow.levels import as_batch
from pycudaops.flow.masks import WriteMotion
from pycudaops.flow.method import QUALITIES, Description, Method, shrink_grey

_THUMBNAIL_POSITIONS = 9_000  # One affine motion needs few, and a search may match them forty times.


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

    @property
    def flow_shape(self) -> Shape:
        sides = self._method.rows, self._method.columns
        return *self.shape[:-3], *((2, *sides) if self.planar else (*sides, 2))

    def _describe(self, run: Stages, images: Any) -> Description:
        return self._method.describe(run, *self._method.read(run, images, self.planar))

    @cached_property
    def _parts(self) -> Description:
        """The specs of the arrays in a pack, which do not depend on the type of the images."""
        run = TracedStages()
        return self._describe(run, run.input(ArraySpec(self.shape, np.uint8), "frame"))

    def _unpack(self, run: Stages, packed: Any) -> Description:
        return dict(zip(self._parts, run.unpack(packed, list(self._parts.values())), strict=True))

    def _compare(self, run: Stages, a: Description, b: Description, guess: Any, alignments: Any = None) -> Any:
        unaligned = b["pixels", 0]
        if guess is not None:
            alignments = run(FitGuess(self.planar), guess) if alignments is None else alignments
            guess = run(SpreadGuess(self.planar), guess, alignments)
        if alignments is not None:
            b = self._method.describe(run, *run(AlignFrame(), unaligned, b["known", 0], alignments))
        flow, valid, overlaps = self._method.compare(run, a, b, guess, unaligned)
        if alignments is not None:
            flow, valid = run(UndoAlignment(), flow, valid, alignments)
        return run(WriteMotion(self.shape[:-3], self.planar, self.detect_cuts), flow, valid, overlaps)


@dataclass(frozen=True)
class Estimate(_ForImages):
    results = WriteMotion.results

    def stages(self, run: Stages, a: Any, b: Any, guess: Any = None) -> Any:
        return self._compare(run, self._describe(run, a), self._describe(run, b), guess)


@dataclass(frozen=True)
class DescribeFrame(_ForImages):
    """Gives all that is worked out from one frame alone, packed in one array of bytes."""

    def stages(self, run: Stages, frame: Any) -> Any:
        return run.pack(list(self._describe(run, frame).values()))


@dataclass(frozen=True)
class CompareFrames(_ForImages):
    """Takes two results of `DescribeFrame` to those of `Estimate`. Given `alignments`, it fits none to the guess."""

    results = WriteMotion.results

    def stages(self, run: Stages, a: Any, b: Any, guess: Any = None, alignments: Any = None) -> Any:
        return self._compare(run, self._unpack(run, a), self._unpack(run, b), guess, alignments)


@dataclass(frozen=True)
class Thumbnail(_ForImages):
    """Takes a result of `DescribeFrame` to the grey image that the search over turns and zooms gets."""

    @property
    def pixel(self) -> float | None:
        """The side of its pixels. Frames that are too long and thin have no thumbnail."""
        return self._method.matcher_pixel(_THUMBNAIL_POSITIONS, finest=1)

    def stages(self, run: Stages, packed: Any) -> Any:
        assert self.pixel
        return shrink_grey(run, self._unpack(run, packed), self.pixel)
