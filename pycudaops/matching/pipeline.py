"""One run of the matcher as one operator, which nests the plans of its stages. The results are `Correlate`'s."""

from dataclasses import dataclass

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.matching.correlation import Correlate
from pycudaops.matching.descriptors import CutPatches, DescribePixels


def _into_scratch(p: Planner, stage: Op, given: Buffer) -> Buffer:
    spec = stage.infer(given)
    p.call(stage, given, result := p.scratch(spec.shape, spec.dtype))
    return result


@dataclass(frozen=True)
class MatchPixels(Op):
    """Matches the patches of `a` with the positions of `b`, given their pixel descriptors. A device needs `half`."""

    half: bool

    results = Correlate.results

    @property
    def _cuts(self) -> tuple[CutPatches, CutPatches]:
        return CutPatches(dense=False, half=self.half), CutPatches(dense=True, half=self.half)

    def infer(self, a: ArraySpec, b: ArraySpec) -> tuple[ArraySpec, ...]:
        return Correlate().infer(self._cuts[0].infer(a), self._cuts[1].infer(b))

    def reference(self, a: Array, b: Array) -> tuple[Array, ...]:
        return Correlate().reference(self._cuts[0](a), self._cuts[1](b))

    def plan(self, p: Planner, a: Buffer, b: Buffer, *results: Buffer) -> None:
        p.call(Correlate(), _into_scratch(p, self._cuts[0], a), _into_scratch(p, self._cuts[1], b), *results)


@dataclass(frozen=True)
class MatchImages(Op):
    """The same, given what `images.prepare` returns."""

    downscale: int
    half: bool

    results = Correlate.results

    def infer(self, a: ArraySpec, b: ArraySpec) -> tuple[ArraySpec, ...]:
        return MatchPixels(self.half).infer(*map(DescribePixels(self.downscale).infer, (a, b)))

    def reference(self, a: Array, b: Array) -> tuple[Array, ...]:
        return MatchPixels(self.half).reference(*map(DescribePixels(self.downscale).reference, (a, b)))

    def plan(self, p: Planner, a: Buffer, b: Buffer, *results: Buffer) -> None:
        pixels = (_into_scratch(p, DescribePixels(self.downscale), image) for image in (a, b))
        p.call(MatchPixels(self.half), *pixels, *results)
