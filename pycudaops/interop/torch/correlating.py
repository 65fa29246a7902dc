"""Stand-ins for the correlation extensions: `spatial_correlation_sampler`, and RAFT's `CorrBlock`."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import pycudaops
from pycudaops.extend import Checker, Layer
from pycudaops.interop.torch.modules import LayerBinding, built_in
from pycudaops.interop.torch.stand_in import as_convolution_would, as_int, promoted_under_autocast
from pycudaops.layers.correlation.lookup import LookUpPacked
from pycudaops.layers.correlation.maps import PackMaps

Correlation = built_in(pycudaops.Correlation)
_correlate = Correlation._binding.forward

_check = Checker("spatial_correlation_sample")


def _pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    """PyTorch 2.6 cannot compile `Checker.pair`, whose `isinstance` takes a union."""
    items = value if isinstance(value, (tuple, list)) else (value, value)
    if len(items) != 2:
        raise ValueError(_check.complaint(name, value, "one value or a pair"))
    return _check.integer(name, as_int(items[0]), least), _check.integer(name, as_int(items[1]), least)


def _sum_windows(products: Tensor, axis: int, size: int, stride: int, dilation: int) -> Tensor:
    """A convolution would do it, but in TF32 or under autocast that would round the products."""
    span = dilation * (size - 1) + 1
    if products.shape[axis] < span:
        raise ValueError(_check.complaint("kernel_size", size, "small enough to fit in the padded image"))
    windows = products.unfold(axis, span, stride)
    return reduce(torch.add, [windows[..., tap] for tap in range(0, span, dilation)])


def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: Any = 1,
    patch_size: Any = 1,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    dilation_patch: Any = 1,
) -> Tensor:
    """The function of that name in `spatial_correlation_sampler`. It returns (N, patch rows, patch columns, H, W)."""
    kernel, patch, strides = _pair("kernel_size", kernel_size), _pair("patch_size", patch_size), _pair("stride", stride)
    pads, spread = _pair("padding", padding, least=0), _pair("dilation", dilation)
    apart_y, apart_x = _pair("dilation_patch", dilation_patch)
    input1, input2 = promoted_under_autocast((input1, input2))

    is_pointwise, radius_y, radius_x = kernel == (1, 1) and pads == (0, 0), patch[0] // 2, patch[1] // 2
    step_y, step_x = strides if is_pointwise else (1, 1)
    settings = (
        f'{{"radius": [{radius_y}, {radius_x}], "dilation": [{apart_y}, {apart_x}], "stride": [{step_y}, {step_x}], '
        '"mean": false, "layout": "NCHW"}'
    )
    products: Tensor = _correlate(input1, input2, settings).unflatten(1, (2 * radius_y + 1, 2 * radius_x + 1))
    if not patch[0] % 2 or not patch[1] % 2:  # An even patch reaches one further forward than back.
        products = products[:, -patch[0] :, -patch[1] :]
    if not is_pointwise:
        products = functional.pad(products, (pads[1], pads[1], pads[0], pads[0]))
        for axis in (0, 1):
            products = _sum_windows(products, 3 + axis, kernel[axis], strides[axis], spread[axis])
    return products.contiguous()


def sample_as(module: Any, input1: Tensor, input2: Tensor) -> Tensor:
    """Sample with the attributes of a `SpatialCorrelationSampler`, ours or the original."""
    window = module.kernel_size, module.patch_size, module.stride, module.padding
    return spatial_correlation_sample(input1, input2, *window, module.dilation, module.dilation_patch)


class SpatialCorrelationSampler(torch.nn.Module):
    """`spatial_correlation_sample` as a module."""

    __module__ = __package__  # where pickles look for it

    def __init__(
        self,
        kernel_size: Any = 1,
        patch_size: Any = 1,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        dilation_patch: Any = 1,
    ) -> None:
        super().__init__()
        self.kernel_size, self.patch_size, self.stride, self.padding = kernel_size, patch_size, stride, padding
        self.dilation, self.dilation_patch = dilation, dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return sample_as(self, input1, input2)


class _Packing(Layer[PackMaps]):
    def __init__(self, levels: int) -> None:
        self.levels = pycudaops.CorrelationLookup(levels=levels).levels
        super().__init__(PackMaps("NCHW", self.levels))


class _PackedLookup(Layer[LookUpPacked]):
    def __init__(self, radius: int, levels: int) -> None:
        checked = pycudaops.CorrelationLookup(radius, levels)
        self.radius, self.levels = checked.radius, checked.levels
        super().__init__(LookUpPacked("NCHW", self.radius, self.levels))


_pack = LayerBinding(_Packing, "pack_maps", owner="CorrBlock").forward
_look_up = LayerBinding(_PackedLookup, "packed_lookup", owner="CorrBlock").forward


class CorrBlock:
    """RAFT's `CorrBlock` and `AlternateCorrBlock`, with no stored volume. Call it with `coords` of (N, 2, H, W).

    The result is float32, or float64 if the maps are. Under autocast the maps are cast, as for a matrix product.
    """

    __module__ = __package__

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        check = Checker("CorrBlock")
        self.num_levels = check.integer("num_levels", as_int(num_levels))
        self.radius = check.integer("radius", as_int(radius), least=0)
        self._maps = as_convolution_would(fmap1).contiguous(), as_convolution_would(fmap2).contiguous()
        # Gradients go straight to the maps, so those of the coarse levels are never rounded to 16 bits.
        self._packed = _pack(self._maps[0].detach(), self._maps[1].detach(), f'{{"levels": {self.num_levels}}}')

    def __call__(self, coords: Tensor) -> Tensor:
        settings = f'{{"radius": {self.radius}, "levels": {self.num_levels}}}'
        result: Tensor = _look_up(*self._maps, coords, self._packed, settings)
        return result
