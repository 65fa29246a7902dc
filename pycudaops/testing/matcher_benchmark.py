"""Times the matcher by the wall clock, and measures its device memory. Neither depends on what the images show."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import numpy as np
from PIL import Image

from pycudaops.core.elements import Array
from pycudaops.matching import Matcher
from pycudaops.runtime.context import Context
from pycudaops.runtime.launcher import Launcher
from pycudaops.testing.compare import Mismatch

ROWS = [(1242, 375, 2), (450, 375, 1), (741, 500, 1), (1920, 1080, 2)]
"""Width, height and downscale."""

_MOTION = 22, 10


@dataclass(frozen=True)
class Timing:
    row: str
    ms: float  # from pixel descriptors on the device to the list of matches
    whole_ms: float  # of `Matcher.match`, from RGB images in host memory
    gigabytes: float


def moved_pair(width: int, height: int, motion: tuple[int, int]) -> tuple[Array, Array]:
    """Return two crops of one smooth, random RGB picture. Pixel (x, y) of the first is at (x, y) + `motion`."""
    (u, v), rng = motion, np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8))
    picture = np.asarray(noise.resize((width + u, height + v), Image.Resampling.BICUBIC))
    return picture[v:, u:].copy(), picture[:height, :width].copy()


def _milliseconds(work: Callable[[], object]) -> float:
    return 1000 * median(timeit.repeat(work, number=1, repeat=21))


def time_row(width: int, height: int, downscale: int) -> Timing:
    """Use it inside `with KernelRegistry()`."""
    label, pair = f"{width}x{height} downscale {downscale}", moved_pair(width, height, _MOTION)
    matcher, launcher = Matcher(downscale=downscale, device="gpu"), Launcher.of(Context.default())
    matches = matcher.match(*pair)
    right = np.count_nonzero(np.abs(matches[:, 2:4] - matches[:, :2] - _MOTION).max(axis=1) <= downscale)
    if right < 0.98 * len(matches) or right < 0.8 * width * height / (4 * downscale) ** 2:
        raise Mismatch(f"{label}: {right} of {len(matches)} matches are right")

    engine = matcher._engine()
    pixels = engine.describe("a", pair[0]), engine.describe("b", pair[1])
    ms = _milliseconds(lambda: engine.correlate(*engine.cut(*pixels)).matches)
    whole_ms = _milliseconds(lambda: matcher.match(*pair))

    # The kernels are loaded by now, so all that a new matcher takes is its own.
    launcher.release_scratch()
    fresh, free = Matcher(downscale=downscale, device="gpu"), launcher.free_bytes()
    fresh.match(*pair)
    return Timing(label, ms, whole_ms, (free - launcher.context.cuda.mem_get_info()[0]) / 1e9)
