"""Times first calls, each in a new process with an empty cache. Most of the time is the compiler's."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from pycudaops.core.errors import Error
from pycudaops.flow import Flow
from pycudaops.matching import Matcher
from pycudaops.runtime.compile import cache
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.cases.scenes import moved_pair

Work = Callable[[], object]


def _match() -> Work:
    pair = moved_pair(1242, 375, (22, 10))
    return lambda: Matcher(device="gpu").match(*pair)


def _flow() -> Work:
    pair = moved_pair(1242, 375, (22, 10))
    return lambda: Flow(device="gpu").estimate(*pair)


def _training() -> Work:
    import torch

    from pycudaops.interop.torch import BlurPool

    def train(layer: Any, steps: int) -> None:
        for _ in range(steps):
            x = torch.randn(8, 64, dice.randint(48, 128), dice.randint(48, 128), device="cuda", requires_grad=True)
            layer(x).sum().backward()
        torch.cuda.synchronize()

    dice = Random(0)
    train(torch.nn.Identity(), steps=1)  # PyTorch's own start is not timed.
    return lambda: train(BlurPool(), steps=60)


_WORK = {"a match": _match, "a flow": _flow, "60 steps of BlurPool, with new sides at each": _training}


def timings(torch: Any) -> Iterator[dict[str, Any]]:
    """Without the module `torch`, the training is left out."""
    for label in (label for label, prepare in _WORK.items() if torch or prepare is not _training):
        with tempfile.TemporaryDirectory() as folder:
            command, environment = [sys.executable, "-m", __name__, label], {"PYCUDAOPS_CACHE_DIR": folder}
            process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        if process.returncode:
            raise Error(f"{label} failed in a new process:\n{process.stderr}")
        seconds, variants = process.stdout.split()
        yield {"row": label, "seconds": float(seconds), "variants": int(variants)}


if __name__ == "__main__":
    work, _ = _WORK[sys.argv[1]](), Gpu.default()
    start = time.perf_counter()
    work()
    print(time.perf_counter() - start, len(cache.entries()))
