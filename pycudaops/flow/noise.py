"""Measures what the two frames of a pair do not share: noise, or detail that only one has in focus."""

from dataclasses import dataclass

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.flow import grid

_SAMPLES = 512
_FAINT = 0.5  # the variance, in levels, below which a patch is flat
_UNTRUSTED = 0.03  # how much a seed with no weight counts
_CLEAN_LEVELS, _CLEAN_SHARE = 1.0, 0.12  # Clean footage has about this much of each, which is taken off.
_MACROS = {
    "SAMPLES": _SAMPLES,
    "FAINT": _FAINT,
    "UNTRUSTED": _UNTRUSTED,
    "CLEAN_LEVELS": _CLEAN_LEVELS,
    "CLEAN_SHARE": _CLEAN_SHARE,
}


@dataclass(frozen=True)
class MeasureNoise(Op):
    """Gives each pair's `Noise` on one level. The pixels of the seeds' level are `scale` of this one's."""

    scale: int

    def infer(self, a: ArraySpec, b: ArraySpec, seeds: ArraySpec) -> ArraySpec:
        return ArraySpec((a.shape[0], 2), np.float32)

    def reference(self, a: Array, b: Array, seeds: Array) -> Array:
        places = grid.sampled_places(seeds.shape, _SAMPLES)
        sampled, offsets = seeds[: len(a), *places, None], np.mgrid[-2:3, -2:3].reshape(2, 25)
        y, x = (2 * self.scale * start[:, None] + offset for start, offset in zip(places, offsets, strict=True))
        own = grid.clamped(a, y, x)[..., 1]
        other = grid.nearest(grid.bilinear(b[..., 1:2].astype(np.float32), y, x, self.scale * sampled[..., :2]))[..., 0]
        own, other = own / grid.STEPS, other / grid.STEPS
        texture, residual = own.var(axis=2) + other.var(axis=2), (own - other).var(axis=2)
        counts = np.where(sampled[..., 0, 2] > 0, 1, _UNTRUSTED * (texture > _FAINT))
        weights = counts / np.maximum(counts.sum(axis=1, keepdims=True), _UNTRUSTED)
        root, share = ((weights * each).sum(axis=1) for each in (residual**0.25, residual / (texture + _FAINT)))
        return np.stack([root**2 - _CLEAN_LEVELS, (share - _CLEAN_SHARE) / (1 - _CLEAN_SHARE)], axis=1).clip(min=0)

    def plan(self, p: Planner, a: Buffer, b: Buffer, seeds: Buffer, noise: Buffer) -> None:
        p.launch(
            grid.source(p, "noise", _MACROS),
            "measure_noise",
            grid=(1, a.shape[0]),
            block=_SAMPLES,
            a=a,
            b=b,
            seeds=seeds,
            noise=noise,
            size=grid.size(a.shape),
            seed_grid=grid.size(seeds.shape),
            scale=self.scale,
        )
