"""Work on other libraries' streams. PyCUDA cannot launch on them, so one of ours is ordered with them both ways."""

import threading
from collections.abc import Hashable
from itertools import count

from pycudaops.runtime import driver, libcuda
from pycudaops.runtime.context import Context

_LEGACY, _PER_THREAD = 1, 2  # the handles of the two default streams
_NON_BLOCKING = 1
_LANES = 256  # in a context


def foreign(handle: int | None) -> tuple[int] | None:
    """Return the `View.stream` for another library's stream."""
    return None if not handle or handle == _LEGACY else (handle,)


class Lane:
    """A stream of ours. Between `follow` and `lead`, work on it is as if it were on the streams that they are given.

    Hold `lock` from one to the other. Events carry the order, so the host never waits, and graph capture follows it.
    """

    def __init__(self, context: Context) -> None:
        with context.current():
            self.stream = driver.keep_for_good(context.cuda.Stream(_NON_BLOCKING))
            self._event = libcuda.create_event()
        self._handle: int = self.stream.handle
        self.lock = threading.RLock()

    def follow(self, handles: tuple[int, ...]) -> None:
        for handle in handles:
            libcuda.order(handle, self._handle, self._event)

    def lead(self, handles: tuple[int, ...]) -> None:
        for handle in handles:
            libcuda.order(self._handle, handle, self._event)


class Lanes:
    """Gives each foreign stream a lane. Nothing tells us when a stream is destroyed, so lanes are handed out in turn.

    Two streams that share a lane still get right results, but our kernels on them do not overlap.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._turns = context, count()
        self._made: dict[int, Lane] = {}
        self._assigned: dict[Hashable, Lane] = {}

    def of(self, handle: int) -> Lane:
        key = (threading.get_ident(),) if handle == _PER_THREAD else handle
        if (lane := self._assigned.get(key)) is None:
            if (turn := next(self._turns) % _LANES) == 0:
                self._assigned.clear()
            lane = self._assigned[key] = self._made[turn] = self._made.get(turn) or Lane(self._context)
        return lane
