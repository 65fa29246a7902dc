"""One run of the matcher as one operator, which nests the plans of its stages."""

from dataclasses import dataclass

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.matching.correlation import Correlate
from pycudaops.matching.descriptors import CutPatches, DescribePixels
from pycudaops.matching.stillness import ScoreStandingStill


def _into_scratch(p: Planner, stage: Op, given: Buffer, **scalars: object) -> Buffer:
    spec = stage.infer(given)
    p.call(stage, given, result := p.scratch(spec.shape, spec.dtype), **scalars)  # type: ignore[arg-type]
    return result


@dataclass(frozen=True)
class MatchPixels(Op):
    """Matches the patches of `a` with the positions of `b`, given their pixel descriptors. A device needs `half`.

    The results are `Correlate`'s, and then `ScoreStandingStill`'s.
    """

    half: bool
    radius: float | None = None

    results = (*Correlate.results, "still")

    @property
    def _cuts(self) -> tuple[CutPatches, CutPatches]:
        return CutPatches(dense=False, half=self.half), CutPatches(dense=True, half=self.half)

    def infer(self, a: ArraySpec, b: ArraySpec) -> tuple[ArraySpec, ...]:
        descriptors = self._cuts[0].infer(a), self._cuts[1].infer(b)
        return *Correlate().infer(*descriptors), ScoreStandingStill().infer(*descriptors)

    def reference(self, a: Array, b: Array) -> tuple[Array, ...]:
        descriptors = self._cuts[0](a), self._cuts[1](b)
        return *Correlate(self.radius).reference(*descriptors), ScoreStandingStill().reference(*descriptors)

    def plan(self, p: Planner, a: Buffer, b: Buffer, *results: Buffer) -> None:
        descriptors = _into_scratch(p, self._cuts[0], a), _into_scratch(p, self._cuts[1], b)
        p.call(Correlate(self.radius), *descriptors, *results[:-1])
        p.call(ScoreStandingStill(), *descriptors, results[-1])  # Its many small launches are queued during the rest.


@dataclass(frozen=True)
class MatchImages(Op):
    """The same, given the pixels and gains of two `Picture`s. `max_motion` is in their pixels."""

    downscale: int
    half: bool
    max_motion: float | None = None

    results = MatchPixels.results

    @property
    def _stages(self) -> tuple[DescribePixels, MatchPixels]:
        radius = None if self.max_motion is None else self.max_motion / self.downscale
        return DescribePixels(self.downscale), MatchPixels(self.half, radius)

    def infer(self, a: ArraySpec, b: ArraySpec) -> tuple[ArraySpec, ...]:
        describe, match = self._stages
        return match.infer(describe.infer(a), describe.infer(b))

    def reference(self, a: Array, b: Array, *, a_gain: float = 1, b_gain: float = 1) -> tuple[Array, ...]:
        describe, match = self._stages
        return match.reference(describe.reference(a, gain=a_gain), describe.reference(b, gain=b_gain))

    def plan(self, p: Planner, a: Buffer, b: Buffer, *results: Buffer) -> None:
        describe, match = self._stages
        a_pixels = _into_scratch(p, describe, a, gain=p.scalar("a_gain"))
        b_pixels = _into_scratch(p, describe, b, gain=p.scalar("b_gain"))
        p.call(match, a_pixels, b_pixels, *results)
