"""Times the matcher by the wall clock, and measures its device memory. Neither depends on what the images show."""

import timeit
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import numpy as np

from pycudaops.matching import Matcher
from pycudaops.matching.descriptors import DescribePixels
from pycudaops.matching.engines import Bests
from pycudaops.matching.levels import level_0_shape
from pycudaops.matching.pipeline import MatchPixels
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.cases.scenes import moved_pair
from pycudaops.testing.checks.compare import Mismatch

_ROWS = [(1242, 375, 2), (450, 375, 1), (741, 500, 1), (1920, 1080, 2)]
"""Width, height and downscale."""

_MOTION = 22, 10


def _milliseconds(work: Callable[[], object]) -> float:
    return 1000 * median(timeit.repeat(work, number=1, repeat=21))


def _time_row(width: int, height: int, downscale: int) -> dict[str, Any]:
    """`ms` is from pixel descriptors on the device to the list of matches, and `whole_ms` from RGB images."""
    label, pair = f"{width}x{height} downscale {downscale}", moved_pair(width, height, _MOTION)
    matcher, gpu = Matcher(downscale=downscale, device="gpu"), Gpu.default()
    matches = matcher.match(*pair)
    right = np.count_nonzero(np.abs(matches[:, 2:4] - matches[:, :2] - _MOTION).max(axis=1) <= downscale)
    if right < 0.98 * len(matches) or right < 0.8 * width * height / (4 * downscale) ** 2:
        raise Mismatch(f"{label}: {right} of {len(matches)} matches are right")

    pixels, stages = [DescribePixels(downscale)(gpu.upload(image)) for image in pair], MatchPixels(half=True)
    results, level_0 = stages(*pixels), level_0_shape(pair[0].shape, pair[1].shape, downscale)
    ms = _milliseconds(lambda: Bests(level_0, *map(gpu.download, stages(*pixels, out=results))).matches)
    whole_ms = _milliseconds(lambda: matcher.match(*pair))

    # The kernels are loaded by now, so all that a new matcher takes is its own.
    gpu.release_memory()
    fresh, free = Matcher(downscale=downscale, device="gpu"), gpu.free_bytes()
    fresh.match(*pair)
    return {
        "row": label,
        "ms": ms,
        "whole_ms": whole_ms,
        "gigabytes": (free - libcuda.memory_info()[0]) / 1e9,
    }


def timings() -> Iterator[dict[str, Any]]:
    """Use it with a context current."""
    return (_time_row(*row) for row in _ROWS)
