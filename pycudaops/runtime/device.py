"""Where plans run: a CUDA context, or the host emulator."""

from collections.abc import Callable
from typing import Any, Protocol

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.plan import Limits, Plan

Streams = tuple[int, ...]
"""The handles of a call's streams, 0 being the default one. It runs on the first, ordered both ways with the rest."""

BoundPlan = Callable[[tuple[Any, ...], Streams], None]
"""Queues a plan, given the addresses of its arrays followed by its scalars."""

Allocator = Callable[[Any], tuple[Any, int]]
"""Makes a result of one shape and type, given the call's first array. It returns the result and its address."""

ScratchLender = Callable[[Any, int, int], tuple[object, int] | None]
"""Takes a device, a size, and the number of the graph capture that is in progress or 0. It returns what keeps the
scratch space and its address, or None if its pool would not keep the memory for that graph."""


class Device(Protocol):
    @property
    def limits(self) -> Limits: ...

    def bind(self, plan: Plan, pool: ScratchLender | None, loaded: dict[Any, Any]) -> BoundPlan:
        """Compile what `plan` needs, and check all its launches. Scratch is from `pool`, or else the device's own.

        The caller keeps `loaded` for its next plan. Code that the device has put there is not checked for edits again.
        """

    def wait(self, stream: int) -> None:
        """Return when all that is queued on `stream` has run."""

    def allocate(self, shape: Shape, dtype: DType) -> Any: ...

    def allocator(self, shape: Shape, dtype: DType) -> Allocator: ...

    def upload(self, host: Array, *, out: Any = None) -> Any: ...

    def download(self, array: Any) -> Array: ...

    def downloader(self) -> Callable[[Any], Array]:
        """Return a `download` for the results of all that is now queued. Later work goes on while it copies."""

    def read(self, address: int, shape: Shape, dtype: DType) -> Array:
        """Wait for the default stream, and return a copy of the memory at `address`."""

    def window(self, array: Any, start: int, shape: Shape) -> Any:
        """Return the part of an array that begins at flat element `start`, as an array of `shape`."""

    def free_bytes(self) -> int:
        """Return the free memory, and the scratch space and idle memory that would be let go to make room."""

    def release_memory(self) -> None:
        """Let go of those two."""
