"""The search over turns and zooms: the matcher's own, on thumbnails, and one affine fit to its matches."""

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.flow import align, grid
from pycudaops.matching.matcher import Matcher
from pycudaops.runtime.device import Device

_TRIALS, _REFITS = 512, 3
_NEAR = 4  # the pixels of a thumbnail within which a match fits a motion
_FEWEST, _LEAST_SHARE = 12, 0.15  # of the matches that must fit
_HOLD = 100  # squared pixels. It holds the slopes to the turn and zoom that won, along which the matches may lie.


def _affine_motion(matches: Array) -> tuple[Array, Array] | None:
    """Return the slopes of the motion that most matches share, and a match `x1 y1 x2 y2` that it has exactly."""
    if len(matches) < _FEWEST:
        return None
    # In complex numbers, the turn and zoom between two matches is a quotient. The seed is fixed, so results repeat.
    starts, ends = (matches[:, n] + 1j * matches[:, n + 1] for n in (0, 2))
    first, second = np.random.default_rng(0).integers(len(matches), size=(2, _TRIALS, 1))
    apart = starts[second] - starts[first]
    turns = (ends[second] - ends[first]) / np.where(apart == 0, 1, apart)
    trials = np.abs(ends[first] + turns * (starts - starts[first]) - ends) < _NEAR
    fits, turn = trials[best := trials.sum(axis=1).argmax()], turns[best, 0]
    held = np.array([[turn.real, -turn.imag], [turn.imag, turn.real]])
    for _ in range(_REFITS):
        if fits.sum() < _FEWEST:
            return None
        middle = matches[fits].mean(axis=0)
        p, q = np.hsplit(matches - middle, 2)
        matrix = np.linalg.solve(p[fits].T @ p[fits] + _HOLD * np.eye(2), p[fits].T @ q[fits] + _HOLD * held.T).T
        fits = np.linalg.norm(p @ matrix.T - q, axis=1) < _NEAR
    return (matrix - np.eye(2), middle) if fits.mean() >= _LEAST_SHARE else None


class TurnSearch:
    def __init__(self, max_rotation: float, max_scale: float) -> None:
        # The matcher tries multiples of 45 degrees and powers of sqrt(2). Half a step more has it try the nearest.
        rotation, scale = max_rotation + 22.5, min(max_scale, align.MOST_ZOOM) * 2**0.25
        self._matcher = Matcher(downscale=2, max_rotation=rotation, max_scale=scale, device="cpu")

    def alignments(self, a: Array, b: Array, pixel: float, device: Device | None) -> Array:
        """`a` and `b` are batches of thumbnails, whose pixels are `pixel` wide. They are matched on `device`."""
        alignments = np.zeros((len(a), grid.MODEL), np.float32)
        for alignment, first, second in zip(alignments, a, b, strict=True):
            found = _affine_motion(self._matcher._match(first, second, device=device)[:, :4].astype(np.float64))
            if found and align.is_wanted(slopes := found[0]):
                start, end = np.split((found[1] + 0.5) * pixel - 0.5, 2)
                alignment[:6] = *(end - start - slopes @ start), *slopes.flat
        return alignments
