"""The warm path of an eager call on one CUDA tensor. It only allocates the results and launches.

On all but large tensors a call's time is the host's, so what an earlier call has checked is not checked again.
PyTorch's pool hands out the same addresses again and again, and an address also stands for the card, the context and
the alignment.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend.caller import Caller
from pycudaops.extend.halves import Halves
from pycudaops.runtime.arrays import view
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.device import BoundPlan

Replay = Callable[[Tensor], Any]
Queue = BoundPlan | Halves | None
Rest = tuple[Any, ...]  # the arguments after the tensor

_KEPT_REPLAYS = 4096

try:  # These are what PyTorch's compiler generates. The public calls take twice as long.
    _empty: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    _stream_of, _current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice
except AttributeError:
    _empty = None


def queue_of(caller: Caller, x: Tensor) -> Queue:
    """Return what `caller` has launched on `x` alone, unless a copy of `x` was given to it."""
    return caller.known_queue(view(x, "x").traits) if x.is_contiguous() else None


def _batch_key(x: Tensor, rest: Rest) -> tuple[Any, ...]:
    """Return what batches that differ only in length and address have in common."""
    address = x.data_ptr()
    place = x.get_device(), libcuda.pointer_context(address), address % VECTOR_BYTES
    return place, tuple(x.shape)[1:], x.is_contiguous(), x.dtype, x.is_neg(), rest


def _replay(run: Replay, device: int, is_one: bool, queue: BoundPlan, specs: list[Any], x: Tensor) -> Any:
    """`specs` has each result's shape, strides and type. What cannot be done here is left to `run`."""
    if _current_device() != device:
        return run(x)
    outs, values = [], [x.data_ptr()]
    try:
        for spec in specs:
            outs.append(out := _empty(*spec))
            values.append(out.data_ptr())
    except torch.OutOfMemoryError:
        return run(x)
    queue((*values, 1.0, 0.0), (_stream_of(device),))
    return out if is_one else tuple(outs)


class Replays:
    """Those of one operator. `exact` has them by the tensor's address, shape, strides and type, and the rest."""

    def __init__(self) -> None:
        self.exact: dict[tuple[Any, ...], Replay] = {}
        self._batches: dict[tuple[Any, ...], tuple[Halves, Callable[..., Any], list[Any]]] = {}

    def for_new_length(self, x: Tensor, rest: Rest) -> Replay | None:
        found = self._batches and x.is_cuda and x.ndim and self._batches.get(_batch_key(x, rest))
        if not found or (queue := found[0].queue(count := x.shape[0])) is None:
            return None
        return partial(found[1], queue, [((count, *shape[1:]), strides, dtype) for shape, strides, dtype in found[2]])

    def remember(self, key: tuple[Any, ...], x: Tensor, rest: Rest, queue: Queue, results: Any, run: Replay) -> None:
        """`queue` has just made `results` from `x`."""
        if queue is None or _empty is None:
            return
        if len(self.exact) + len(self._batches) >= _KEPT_REPLAYS:
            self.clear()
        is_one = isinstance(results, Tensor)
        specs = [(tuple(each.shape), each.stride(), each.dtype) for each in ([results] if is_one else results)]
        replay = partial(_replay, run, x.get_device(), is_one)
        if isinstance(queue, Halves):
            self._batches[_batch_key(x, rest)] = queue, replay, specs
        else:
            self.exact[key] = partial(replay, queue, specs)

    def clear(self) -> None:
        self.exact.clear()
        self._batches.clear()
