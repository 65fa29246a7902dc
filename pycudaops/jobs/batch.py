"""Works through pairs of images in one process. Threads read ahead of the computation, and write behind it."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, Protocol

from pycudaops.core.cores import core_count

_DEPTH = min(max(core_count(), 4), 8)  # pairs being read, and pairs being written

PAIR_ERRORS = (ValueError, MemoryError)
"""What fails only its own pair. Any other error, such as a missing GPU, would fail them all."""

_computing = threading.Lock()  # A Dask worker's threads read and write together, but its memory holds only one pair.


class Outcome(NamedTuple):
    number: int  # the pair's line in a list, or its first frame
    failure: str = ""
    warnings: Sequence[str] = ()
    is_cut: bool = False
    picture: Any = None  # for a film


class Job(Protocol):
    """What is done with each pair, which is anything that has a `number`. Both pickle, to go to a cluster."""

    def read(self, pairs: Sequence[Any], pool: Executor) -> Iterator[Callable[[], Any]]:
        """Start to read each pair when it is asked for, and give a function that waits for its images."""

    def compute(self, pair: Any, images: Any) -> Any: ...

    def write(self, pair: Any, results: Any) -> Outcome: ...


def _failed(pair: Any, error: Exception) -> Outcome:
    return Outcome(pair.number, str(error) or "out of memory")


def _write(job: Job, pair: Any, results: Any) -> Outcome:
    try:
        return job.write(pair, results)
    except PAIR_ERRORS as error:
        return _failed(pair, error)


def run(job: Job, pairs: Sequence[Any]) -> Generator[Outcome, None, None]:
    """Give each pair's outcome, in order. The computation is in this thread, so Ctrl-C stops it at once."""
    with ThreadPoolExecutor(_DEPTH) as readers, ThreadPoolExecutor(_DEPTH) as writers:
        unread = job.read(pairs, readers)
        reading, writing = deque(islice(unread, _DEPTH)), deque[Future[Outcome]]()
        for pair in pairs:
            reading.extend(islice(unread, 1))
            try:
                images = reading.popleft()()
                with _computing:
                    written = writers.submit(_write, job, pair, job.compute(pair, images))
            except PAIR_ERRORS as error:
                (written := Future[Outcome]()).set_result(_failed(pair, error))
            writing.append(written)
            while writing and (len(writing) > _DEPTH or writing[0].done() or not reading):
                yield writing.popleft().result()
