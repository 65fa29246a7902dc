"""Makes many calls with changing shapes from 8 threads on 8 streams, and fails if memory grows or a result is wrong.

Nothing else may be using the card.
"""

import ctypes
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import psutil

from pycudaops import (
    Aggregate,
    Argsort,
    ChannelMaxPool,
    Correlation,
    CorrelationLookup,
    GaussianPool,
    KernelRegistry,
    NearestUpsample,
    Resize,
    Splat,
    Warp,
)
from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import Shape
from pycudaops.flow import Flow
from pycudaops.runtime.arrays import to_host
from pycudaops.runtime.cuda import driver
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.compare import compare
from pycudaops.testing.emulator import Emulator

THREADS, ROUNDS = 8, 5
CACHE_LIMIT = 128
MOST_GROWTH_MB = 8  # from the second round to the last
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h

# Each layer, with the channels of any inputs after its first. None is as many as the first has.
LAYERS: dict[Any, tuple[int | None, ...]] = {
    GaussianPool(3, 2, 1): (),
    GaussianPool(17, 9, 8): (),  # It needs scratch space.
    NearestUpsample(): (),
    Resize(scale=1.5): (),
    Argsort(4): (),
    Aggregate(1): (),
    ChannelMaxPool(2): (),
    Warp(): (2,),
    Splat(): (2, 1),
    Correlation(2): (None,),
    CorrelationLookup(1, 2): (None, 2),
}
FLOW = Flow(quality="fast")
FLOW_EVERY = 400  # calls
DATA = np.random.default_rng(0).random(60 * 60 * 12 * 16, np.float32)


def on_stream(data: Any, stream: Any, shape: Shape) -> Any:
    """Return the start of `data` as another library's array, which is used on `stream`."""
    interface = {"shape": shape, "typestr": "<f4", "data": (int(data.gpudata), True), "stream": stream.handle}
    return SimpleNamespace(__cuda_array_interface__={**interface, "version": 3})


def on_host(shape: Shape) -> Any:
    return DATA[: np.prod(shape)].reshape(shape)


def work(seed: int, array_of: Callable[[Shape], Any], calls: int, largest: int, check_every: int) -> int:
    """Return how many results were checked."""
    dice = Random(seed)
    for call in range(1, calls + 1):
        layer, count, channels = dice.choice(list(LAYERS)), dice.randint(1, largest), dice.randint(1, largest)
        shapes = [(count, each or channels, 12, 16) for each in (channels, *LAYERS[layer])]
        results = layer.fprop(*map(array_of, shapes), inference=True)
        if check_every and call % check_every == 0:
            expected = layer.fprop(*map(on_host, shapes), inference=True)
            for result, wanted in zip(*(r if isinstance(r, tuple) else [r] for r in (results, expected)), strict=True):
                compare(to_host(result), wanted)
        if call % FLOW_EVERY == 0:
            frame = array_of((64 + count, 64 + channels))
            motion = FLOW.estimate(frame, frame)
            if check_every and np.abs(to_host(motion.forward)).max() > 0.1:
                raise SystemExit("a frame moved against itself")
    return check_every and calls // check_every


def soak(sources: Sequence[Callable[[Shape], Any]], free_bytes: Callable[[], int], calls: int, **options: int) -> None:
    # What malloc keeps for reuse comes and goes by tens of megabytes, unless large blocks go straight back.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 65536)
    # `malloc_trim` leaves the free end of each thread's arena, and glibc has by now raised the limit on that.
    libc.mallopt(M_TRIM_THRESHOLD, 65536)
    # Caches must be full, and dropping entries, by the second round. Otherwise their filling would look like a leak.
    for cache in (found for found in gc.get_objects() if type(found) is BoundedCache):
        cache.limit = min(cache.limit, CACHE_LIMIT)
    used, checked, each = [], 0, calls // (ROUNDS * THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        for done in range(1, ROUNDS + 1):
            jobs = [pool.submit(work, done * THREADS + i, source, each, **options) for i, source in enumerate(sources)]
            checked += sum(job.result() for job in jobs)
            free = free_bytes()
            libc.malloc_trim(0)
            used.append(np.array([psutil.Process().memory_info().rss, -free]) / 1e6)
            host, card = used[-1] - used[0]
            print(
                f"{done * each * THREADS} calls, {checked} checked: {host:+.1f} MB on the host, {card:+.1f} on the card"
            )
    if (used[-1] - used[1] > MOST_GROWTH_MB).any():
        raise SystemExit("memory grew")


@click.command(help=__doc__)
@click.argument("calls", default=100_000)
@click.option("--check-every", default=50, help="Check one result in this many, or none with 0.")
@click.option("--emulate", is_flag=True, help="Run the kernels on the CPU, on small arrays and with no streams.")
def main(calls: int, check_every: int, emulate: bool) -> None:
    if emulate:
        source = partial(Emulator().window, Emulator().upload(DATA), 0)
        soak([source] * THREADS, lambda: 0, calls, largest=3, check_every=check_every)
        return
    with KernelRegistry():
        data, cuda = Gpu.default().upload(DATA), driver.load()
        sources = [partial(on_stream, data, cuda.Stream(1)) for _ in range(THREADS)]

        def free_bytes() -> int:
            Gpu.default().release_memory()  # The pool keeps each size that it meets, up to its limit.
            return Gpu.default().free_bytes()

        soak(sources, free_bytes, calls, largest=60, check_every=check_every)


if __name__ == "__main__":
    main()
