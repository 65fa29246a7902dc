"""What PyTorch must know of each layer: its results' shapes, its linear map, and how to batch it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pycudaops.interop.torch_operators import Operators
from pycudaops.layers.aggregate import Aggregate
from pycudaops.layers.argsort import Argsort
from pycudaops.layers.blur_pool import BlurPool
from pycudaops.layers.channel_max_pool import ChannelMaxPool
from pycudaops.layers.gaussian_pool import GaussianPool
from pycudaops.layers.nearest_upsample import NearestUpsample
from pycudaops.layers.pyramid.level import AXES
from pycudaops.layers.radial_mask import RadialMask


class _ChannelsLast(NamedTuple):
    """An NHWC layer, for tensors whose axes are in the order NCHW."""

    layer: Any


def _as_nhwc(method: Any) -> Any:
    """Make a method of (layer, perhaps a shape, tensor) take `_ChannelsLast` too."""

    def renaming(self: Operators, layer: Any, *given: Any) -> Any:
        if type(layer) is not _ChannelsLast:
            return method(self, layer, *given)
        shapes = [(n, h, w, c) for n, c, h, w in given[:-1]]
        # In place, since autograd forbids changing a result that is a view.
        return method(self, layer.layer, *shapes, given[-1].permute(0, 2, 3, 1)).transpose_(1, 3).transpose_(2, 3)

    return renaming


class _Resampling(Operators):
    """Its `layout` may also be "channels_last"."""

    def build(self, hyperparameters: dict[str, Any]) -> Any:
        if hyperparameters["layout"] == "channels_last":
            return _ChannelsLast(super().build(hyperparameters | {"layout": "NHWC"}))
        return super().build(hyperparameters)

    run, run_adjoint, fake_adjoint = map(_as_nhwc, (Operators.run, Operators.run_adjoint, Operators.fake_adjoint))

    @_as_nhwc
    def fake(self, layer: Any, x: Tensor) -> Tensor:
        return x.new_empty(layer._output_shape("x", tuple(x.shape)))


class _Masking(Operators):
    inputs = "Tensor corr, Tensor targets"
    fixed = ("Tensor targets",)

    def fake(self, layer: Any, corr: Tensor, targets: Tensor) -> Tensor:
        layer._require_axes("corr", tuple(corr.shape), *AXES)
        return corr.new_empty(corr.shape)


class _Selecting(Operators):
    results = "(Tensor, Tensor)"
    fixed = ("Tensor indices",)
    options: ClassVar[dict[str, Any]] = {"check": False}

    def fix(self, layer: Any, inputs: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        return (results[1],)


class _Sorting(_Selecting):
    def fake(self, layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        if not x.ndim:
            layer._width("x", ())
        shape = (*x.shape[:-1], x.shape[-1] if layer.k is None else layer.k)
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)

    def linear(self, settings: str, x: Tensor, *fixed: Any) -> Tensor:
        return x.gather(-1, fixed[0].long())

    def batched(self, call: Callable[..., Any], size: int, tensors: Sequence[Any], shape: Sequence[int]) -> Any:
        return call(tensors, [size, *shape])


class _ChannelPooling(_Selecting):
    def fake(self, layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        layer._require_axes("x", tuple(x.shape), "B", "C", "H", "W")
        if any(side < layer.kernel_size for side in x.shape[2:]):
            layer._windows("x", tuple(x.shape))
        shape = (x.shape[0], *((side - layer.kernel_size) // layer.stride + 1 for side in x.shape[2:]))
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)

    def linear(self, settings: str, x: Tensor, *fixed: Any) -> Tensor:
        return x.flatten(1).gather(1, fixed[0].flatten(1)).reshape(fixed[0].shape)


class _Aggregating(Operators):
    inputs = "Tensor lower, Tensor? weights"
    results = "(Tensor, Tensor)"
    fixed = ("Tensor? lower", "Tensor? weights")

    def fake(self, layer: Any, lower: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        layer._require_axes("lower", tuple(lower.shape), *AXES)
        patches = [side + 1 if layer.level == 1 else side for side in lower.shape[:2]]
        sides = [(side + 1) // 2 if layer.pool else side for side in lower.shape[2:]]
        return lower.new_empty(patches + sides), lower.new_empty(patches, dtype=torch.float32)

    def fix(self, layer: Any, inputs: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        return inputs[0] if layer.pool else None, inputs[1]

    def linear(self, settings: str, x: Tensor, *fixed: Any) -> Tensor:
        lower, weights = fixed
        if lower is None or not lower.numel():
            return super().linear(settings, x, weights)
        # Each window's winner moves to the window's centre, and all else becomes -inf, so pooling can pick only that.
        rows, columns = lower.shape[2:]
        border = (1, 2 - columns % 2, 1, 2 - rows % 2)
        padded = functional.pad(lower.detach(), border, value=-torch.inf)
        best, places = functional.max_pool2d(padded, 3, 2, return_indices=True)
        chosen = functional.pad(x, border).flatten(2).gather(2, places.flatten(2)).reshape(places.shape)
        spread = chosen.masked_fill(best == -torch.inf, -torch.inf)[:, :, :, None, :, None]
        spread = functional.pad(spread, (0, 1, 0, 0, 0, 1), value=-torch.inf).flatten(4).flatten(2, 3)
        return super().linear(settings, spread, weights)[..., : (rows + 1) // 2, : (columns + 1) // 2].contiguous()

    def batched(self, call: Callable[..., Any], size: int, tensors: Sequence[Any], shape: Sequence[int]) -> Any:
        # Neighbouring patches interact, so volumes cannot be joined.
        each = [call([None if tensor is None else tensor[i] for tensor in tensors], shape) for i in range(size)]
        return tuple(map(torch.stack, zip(*each, strict=True))) if isinstance(each[0], tuple) else torch.stack(each)


aggregate = _Aggregating("aggregate", Aggregate)
argsort = _Sorting("argsort", Argsort)
blur_pool = _Resampling("blur_pool", BlurPool)
channel_max_pool = _ChannelPooling("channel_max_pool", ChannelMaxPool)
gaussian_pool = _Resampling("gaussian_pool", GaussianPool)
nearest_upsample = _Resampling("nearest_upsample", NearestUpsample)
radial_mask = _Masking("radial_mask", RadialMask)
