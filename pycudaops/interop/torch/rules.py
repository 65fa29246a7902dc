"""What some layers add to the binding that is derived: one call for a batch, or a piecewise linear map."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pycudaops.extend import Op
from pycudaops.interop.torch.binding import Binding, map_results
from pycudaops.interop.torch.image_operator import NHWC, to_nchw
from pycudaops.interop.torch.replay import Queue
from pycudaops.layers.aggregate import Average
from pycudaops.layers.argsort import Sort
from pycudaops.layers.channel_max_pool import PoolChannels
from pycudaops.layers.nearest_upsample import RepeatPixels
from pycudaops.layers.pooling import Pool
from pycudaops.layers.radial_mask import Mask


class _JoinedBatches(Binding):
    """For layers whose first axis is of independent samples."""

    def batched(self, layer: Any, call: Callable[..., Any], tensors: Sequence[Any], shape: Sequence[int]) -> Any:
        size = tensors[0].shape[0]
        joined = call([tensor.flatten(0, 1) for tensor in tensors], [size * shape[0], *shape[1:]])
        return map_results(lambda result: result.unflatten(0, (size, shape[0])), joined)


class _ChannelsLast(NamedTuple):
    """An NHWC layer, for tensors whose axes are in the order NCHW."""

    layer: Any


def _as_nhwc(method: Any, takes_shape: bool = False) -> Any:
    """Make a method of (layer, one tensor, ...) take `_ChannelsLast` too."""

    def permuting(self: Binding, layer: Any, tensors: Sequence[Tensor], *rest: Any) -> Any:
        if type(layer) is not _ChannelsLast:
            return method(self, layer, tensors, *rest)
        if takes_shape:
            rest = (*rest[:-1], [rest[-1][i] for i in NHWC])
        return to_nchw(method(self, layer.layer, [tensors[0].permute(NHWC)], *rest))

    return permuting


class _Resampling(_JoinedBatches):
    """Its `layout` may also be "channels_last"."""

    def build(self, hyperparameters: dict[str, Any]) -> Any:
        if hyperparameters["layout"] == "channels_last":
            return _ChannelsLast(super().build(hyperparameters | {"layout": "NHWC"}))
        return super().build(hyperparameters)

    run, fake = _as_nhwc(Binding.run), _as_nhwc(Binding.fake)
    run_backward = _as_nhwc(Binding.run_backward, takes_shape=True)
    fake_backward = _as_nhwc(Binding.fake_backward, takes_shape=True)

    def queue(self, layer: Any, x: Tensor, input_shape: Sequence[int] | None) -> Queue:
        if type(layer) is _ChannelsLast:
            layer, x, input_shape = layer.layer, x.permute(NHWC), input_shape and [input_shape[i] for i in NHWC]
        return super().queue(layer, x, input_shape)

    def portable(self, layer: Any, x: Tensor) -> Any:
        if type(layer) is _ChannelsLast:
            return super().portable(layer.layer, x.permute(NHWC)).permute(0, 3, 1, 2)
        return super().portable(layer, x)


class _Sorting(Binding):
    has_linear_map = True

    def linear(self, settings: str, x: Tensor, given: dict[str, Any]) -> Tensor:
        return x.gather(self.layer(settings).axis, given["indices"].long())

    def batched(self, layer: Any, call: Callable[..., Any], tensors: Sequence[Any], shape: Sequence[int]) -> Any:
        size = tensors[0].shape[0]
        if layer.axis < 0:
            return call(tensors, [size, *shape])
        results = call([tensor.movedim(0, -1) for tensor in tensors], [*shape, size])  # The axis keeps its number.
        return map_results(lambda result: result.movedim(-1, 0), results)


class _ChannelPooling(_JoinedBatches):
    has_linear_map = True

    def linear(self, settings: str, x: Tensor, given: dict[str, Any]) -> Tensor:
        return x.flatten(1).gather(1, given["indices"].flatten(1)).reshape(given["indices"].shape)


class _Aggregating(Binding):
    has_linear_map = True

    def fixed(self, settings: str, values: Sequence[Any]) -> list[Tensor | None]:
        lower, weights = super().fixed(settings, values)
        return [lower if self.layer(settings).pool else None, weights]

    def linear(self, settings: str, x: Tensor, given: dict[str, Any]) -> Tensor:
        lower = given["lower"]
        if lower is None or not lower.numel():
            return super().linear(settings, x, given)
        # Each window's winner moves to the window's centre, and all else becomes -inf, so pooling can pick only that.
        rows, columns = lower.shape[2:]
        border = (1, 2 - columns % 2, 1, 2 - rows % 2)
        padded = functional.pad(lower.detach(), border, value=-torch.inf)
        best, places = functional.max_pool2d(padded, 3, 2, return_indices=True)
        chosen = functional.pad(x, border).flatten(2).gather(2, places.flatten(2)).reshape(places.shape)
        spread = chosen.masked_fill(best == -torch.inf, -torch.inf)[:, :, :, None, :, None]
        spread = functional.pad(spread, (0, 1, 0, 0, 0, 1), value=-torch.inf).flatten(4).flatten(2, 3)
        return super().linear(settings, spread, given)[..., : (rows + 1) // 2, : (columns + 1) // 2].contiguous()


BINDINGS: dict[type[Op], type[Binding]] = {
    Average: _Aggregating,
    Mask: _JoinedBatches,
    Pool: _Resampling,
    PoolChannels: _ChannelPooling,
    RepeatPixels: _Resampling,
    Sort: _Sorting,
}
"""Any other operator gets `Binding` itself."""
