"""Times the flow by the wall clock, from uint8 `GPUArray`s to new ones, and measures its device memory."""

import timeit
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from pycudaops.flow import Flow
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.cases.scenes import moved_pair
from pycudaops.testing.checks.compare import Mismatch

_ROWS = [(1, 1242, 375), (1, 1920, 1080), (1, 3840, 2160), (8, 496, 368)]
"""Pairs, width and height."""

_MOTION = 22, 10


def _measure(gpu: Gpu, quality: str, pair: list[Any]) -> tuple[float, float]:
    """Return milliseconds, and the gigabytes of the results and the scratch space."""
    flow = Flow(quality=quality)
    errors = np.linalg.norm(gpu.download(flow.estimate(*pair).forward)[-1] - _MOTION, axis=-1)
    if (right := np.mean(errors < 0.5)) < 0.95:
        raise Mismatch(f"{flow} on {pair[0].shape}: only {right:.1%} of the flow is right")

    def work() -> None:
        flow.estimate(*pair)
        gpu.wait(stream=0)

    ms = 1000 * median(timeit.repeat(work, number=1, repeat=21))
    gpu.release_memory()
    free, _motion = gpu.free_bytes(), flow.estimate(*pair)
    return ms, (free - libcuda.memory_info()[0]) / 1e9


def timings() -> Iterator[dict[str, Any]]:
    """Use it with a context current."""
    gpu = Gpu.default()
    for count, width, height in _ROWS:
        pair = [gpu.upload(image[None], count) for image in moved_pair(width, height, _MOTION)]
        (best, gigabytes), (fast, _) = (_measure(gpu, quality, pair) for quality in ("best", "fast"))
        yield {"row": f"{count} of {width}x{height}", "best_ms": best, "fast_ms": fast, "gigabytes": gigabytes}
