"""Works through a list of pairs in one process. Threads read ahead of the matcher, and write behind it."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pycudaops.core import drafts
from pycudaops.files import matches
from pycudaops.files.pair_list import Pair
from pycudaops.matching.matcher import Matcher

_DEPTH = 4  # pairs being read, and pairs being written

PAIR_ERRORS = (ValueError, MemoryError)
"""What fails only its own pair. Any other error, such as a missing GPU, would fail them all."""


class Outcome(NamedTuple):
    line: int
    failure: str = ""
    warnings: Sequence[str] = ()


def attempt(pair: Pair, work: Callable[[], matches.Matched]) -> Outcome:
    try:
        return Outcome(pair.line, warnings=work().warnings)
    except PAIR_ERRORS as error:
        return Outcome(pair.line, str(error) or "out of memory")


def read(pair: Pair) -> matches.Images:
    with suppress(OSError):  # The check that follows says what is wrong.
        pair.output.path.parent.mkdir(parents=True, exist_ok=True)
    return matches.read_pair(pair.a, pair.b, [pair.output])


def run(matcher: Matcher, pairs: Sequence[Pair]) -> Generator[Outcome, None, None]:
    """Give each pair's outcome, in order. The matcher runs in this thread, so Ctrl-C stops it at once."""
    with ThreadPoolExecutor(_DEPTH) as readers, ThreadPoolExecutor(_DEPTH) as writers:
        unread = (readers.submit(read, pair) for pair in pairs)
        reading, writing = deque(islice(unread, _DEPTH)), deque[tuple[Pair, Future[matches.Matched]]]()
        for pair in pairs:
            reading.extend(islice(unread, 1))
            try:
                written = writers.submit(matches.save, [pair.output], reading.popleft().result().match(matcher))
            except PAIR_ERRORS as error:
                (written := Future[matches.Matched]()).set_exception(error)
            writing.append((pair, written))
            while writing and (len(writing) > _DEPTH or writing[0][1].done() or not reading):
                oldest, written = writing.popleft()
                yield attempt(oldest, written.result)


def remove_drafts(pairs: Sequence[Pair]) -> None:
    """Remove what killed processes left of these pairs' outputs."""
    drafts.remove_abandoned(os.path.realpath(pair.output.path) for pair in pairs)
