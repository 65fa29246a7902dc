"""Makes many calls with changing shapes from 8 threads on 8 streams, and fails if memory grows or a result is wrong.

    python scripts/soak.py [CALLS]

Nothing else may be using the card.
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from pycudaops import Aggregate, Argsort, ChannelMaxPool, GaussianPool, KernelRegistry, NearestUpsample
from pycudaops.runtime import gpuarrays
from pycudaops.runtime.context import Context
from pycudaops.testing.compare import compare

THREADS, ROUNDS, CHECK_EVERY = 8, 5, 50
MOST_GROWTH_MB = 8  # from the second round to the last

# There are far more shapes than a layer keeps plans for. The second layer needs scratch space.
LAYERS: list[Any] = [
    *(GaussianPool(3, 2, 1), GaussianPool(17, 4, 8), NearestUpsample()),
    *(Argsort(4), Aggregate(1), ChannelMaxPool(2)),
]
DATA = np.random.default_rng(0).random(60 * 60 * 12 * 16, np.float32)


def work(seed: int, stream: Any, data: Any, calls: int) -> None:
    dice = Random(seed)
    for call in range(calls):
        layer, shape = dice.choice(LAYERS), (dice.randint(1, 60), dice.randint(1, 60), 12, 16)
        interface = {"shape": shape, "typestr": "<f4", "data": (data, True), "stream": stream.handle, "version": 3}
        results = layer.fprop(SimpleNamespace(__cuda_array_interface__=interface), inference=True)
        if call % CHECK_EVERY == CHECK_EVERY - 1:
            expected = layer.fprop(DATA[: np.prod(shape)].reshape(shape), inference=True)
            for result, wanted in zip(*(r if isinstance(r, tuple) else [r] for r in (results, expected)), strict=True):
                compare(gpuarrays.download(result), wanted)


def main(calls: int = 100_000) -> None:
    with KernelRegistry(), ThreadPoolExecutor(THREADS) as pool:
        cuda, data, used = Context.default().cuda, gpuarrays.upload(DATA), []
        streams, each = [cuda.Stream(1) for _ in range(THREADS)], calls // (ROUNDS * THREADS)
        for done in range(1, ROUNDS + 1):
            jobs = [pool.submit(work, done * THREADS + i, s, int(data.gpudata), each) for i, s in enumerate(streams)]
            for job in jobs:
                job.result()
            ctypes.CDLL(None).malloc_trim(0)  # What malloc keeps for reuse comes and goes by tens of megabytes.
            free, total = cuda.mem_get_info()
            used.append(np.array([psutil.Process().memory_info().rss, total - free]) / 1e6)
            print(f"{done * each * THREADS} calls: {used[-1][0]:.1f} MB on the host, {used[-1][1]:.1f} on the card")
    if (used[-1] - used[1] > MOST_GROWTH_MB).any():
        raise SystemExit("memory grew")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
