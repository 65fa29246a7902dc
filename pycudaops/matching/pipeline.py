"""One run of the matcher, as one op that is made of its stages."""

from dataclasses import dataclass
from typing import Any

from pycudaops.extend import Pipeline, Stages
from pycudaops.matching.correlation import Correlate
from pycudaops.matching.descriptors import CutPatches, DescribePixels
from pycudaops.matching.stillness import ScoreStandingStill


@dataclass(frozen=True)
class MatchPixels(Pipeline):
    """Matches the patches of `a` with the positions of `b`, given their pixel descriptors. A device needs `half`.

    The results are `Correlate`'s, and then `ScoreStandingStill`'s.
    """

    half: bool
    radius: float | None = None

    results = (*Correlate.results, "still")

    def stages(self, run: Stages, a: Any, b: Any) -> tuple[Any, ...]:
        patches, positions = (
            run(CutPatches(dense=False, half=self.half), a),
            run(CutPatches(dense=True, half=self.half), b),
        )
        bests = run(Correlate(self.radius), patches, positions)
        # This comes last, so that the host queues its many small launches while the card is busy with the rest.
        return *bests, run(ScoreStandingStill(), patches, positions)


@dataclass(frozen=True)
class MatchImages(Pipeline):
    """The same, given the pixels and gains of two `Picture`s. `max_motion` is in their pixels."""

    downscale: int
    half: bool
    max_motion: float | None = None

    results = MatchPixels.results

    def stages(self, run: Stages, a: Any, b: Any, *, a_gain: float = 1, b_gain: float = 1) -> tuple[Any, ...]:
        describe = DescribePixels(self.downscale)
        match = MatchPixels(self.half, radius=None if self.max_motion is None else self.max_motion / self.downscale)
        return match.stages(run, run(describe, a, gain=a_gain), run(describe, b, gain=b_gain))
