"""The warm path of an eager call on CUDA tensors. It only allocates the results and launches.

On all but large tensors a call's time is the host's, so what an earlier call has checked is not checked again.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pycudaops.core.bounded import BoundedCache
from pycudaops.extend.caller import KEPT_SHAPES
from pycudaops.runtime.arrays.base import Traits
from pycudaops.runtime.device import BoundPlan

Replay = Callable[[list[Any], tuple[Any, ...]], Any]
"""Takes the addresses of a call's tensors, and all its arguments. It gives the results."""

PLAIN_TENSORS = Tensor, torch.nn.Parameter

try:  # These are what PyTorch's compiler generates. The public calls take twice as long.
    _empty: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    _stream_of, _current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice
except AttributeError:
    _empty = None

_places = BoundedCache[int, tuple[Any, int]](limit=2**15)
"""The context and the alignment of each address that has been seen. PyTorch's pool hands the same ones out again."""


class Replays:
    """Those of one operator. Scalars follow its tensors, and settings follow those.

    If its bits `may_vary`, it has other launches under `torch.use_deterministic_algorithms`.
    """

    def __init__(self, run: Callable[..., Any], tensor_count: int, first_setting: int, may_vary: bool) -> None:
        self._may_vary = may_vary
        self._run, self._tensor_count, self._first_setting = run, tensor_count, first_setting
        self._known = BoundedCache[tuple[Any, ...], Replay](KEPT_SHAPES)
        self.clear, self.get = self._known.clear, self._known.get

    def describe(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any], bool]:
        """Return the key of a call, the addresses of its tensors, and whether any of them requires a gradient.

        It raises KeyError for a tensor that is new or unusual, and RuntimeError for one that has no address.
        """
        key, addresses, requires_grad = arguments[self._first_setting :], list[Any](), False
        if self._may_vary:
            key += (torch.are_deterministic_algorithms_enabled(),)
        for tensor in arguments[: self._tensor_count]:
            if type(tensor) in PLAIN_TENSORS:
                addresses.append(address := tensor.data_ptr())
                key += (
                    _places[address],
                    tensor.get_device(),
                    tensor.shape,
                    tensor.stride(),
                    tensor.dtype,
                    tensor.is_neg(),
                )
                requires_grad |= tensor.requires_grad
            elif tensor is None:
                addresses.append(0)
                key += (None,)
            else:
                raise KeyError
        return key, addresses, requires_grad

    def remember(
        self, arguments: tuple[Any, ...], results: Any, queue: BoundPlan | None, traits: Sequence[Traits | None]
    ) -> None:
        """`queue` has just made `results` from `arguments`, whose tensors have these `traits`."""
        if queue is None or _empty is None or any(each and 0 in each.shape for each in traits):
            return
        for tensor, each in zip(arguments, traits, strict=False):
            if each and _places.get(address := tensor.data_ptr()) != (place := (each.device, each.alignment)):
                _places.keep(address, place)
        self._known.keep(self.describe(arguments)[0], self._replay(arguments[0].get_device(), queue, results))

    def _replay(self, device: int, queue: BoundPlan, results: Any) -> Replay:
        is_one, run, scalars = isinstance(results, Tensor), self._run, slice(self._tensor_count, self._first_setting)
        specs = [y is not None and (tuple(y.shape), y.stride(), y.dtype) for y in ([results] if is_one else results)]

        def replay(addresses: list[Any], arguments: tuple[Any, ...]) -> Any:
            """Whatever cannot be done here is left to `run`, which either does it or says what is wrong."""
            if _current_device() != device:
                return run(*arguments)
            outs = []
            try:
                for spec in specs:
                    outs.append(out := _empty(*spec) if spec else None)
                    addresses.append(0 if out is None else out.data_ptr())
                queue((*addresses, 1.0, 0.0, *arguments[scalars]), (_stream_of(device),))
            except (torch.OutOfMemoryError, struct.error, OverflowError):
                return run(*arguments)
            return out if is_one else tuple(outs)

        return replay
