"""Runs compilations at the same time, and says so on a terminal if they take long."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from pycudaops.core.cores import core_count

_QUIET_SECONDS = 3


def run_compilers(jobs: Sequence[Callable[[], None]]) -> None:
    """Return when all have run, or raise the first one's error.

    These are plain threads, since an executor refuses work from a thread that outlives the main one.
    """
    waiting, errors = deque(enumerate(jobs)), dict[int, BaseException]()

    def work() -> None:
        while not errors:
            try:
                number, job = waiting.popleft()
            except IndexError:
                return
            try:
                job()
            except BaseException as error:
                errors[number] = error

    threads = [threading.Thread(target=work, daemon=False) for _ in range(min(len(jobs), core_count()))]
    deadline = time.monotonic() + _QUIET_SECONDS
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads) and sys.stderr and sys.stderr.isatty():
            print("pycudaops: compiling kernels. Later runs will load them from the disk cache.", file=sys.stderr)
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()  # After Ctrl-C, only what has started goes on.
    if errors:
        raise errors[min(errors)]
