"""Where this process computes. The CPU's results differ a little from a GPU's, so an output's record says which."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from pycudaops.runtime.placement import Placement


@cache
def resolved(choice: str) -> str:
    """Return "gpu" or "cpu", for a choice that may also be "auto"."""
    if choice != "auto":
        return choice
    return "gpu" if Placement("pycudaops", choice).device() else "cpu"


def expected(choice: str, on_cluster: bool) -> str:
    """Return a run's `Recipe.device`."""
    return "" if on_cluster and choice == "auto" else resolved(choice)


@contextmanager
def starting(choice: str) -> Iterator[None]:
    """Start CUDA in another thread meanwhile, since that takes about as long as counting a short video's frames.

    A failure is not looked at here. It comes again when the device is first used.
    """
    with ThreadPoolExecutor(1) as background:
        background.submit(Placement("pycudaops", choice).device)
        yield
