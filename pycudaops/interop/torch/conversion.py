"""`convert`: puts our modules in the place of other libraries', where they give the same results.

A converted module takes over all of the original's attributes, buffers and hooks, so checkpoints are as they were.
The sizes below which it runs PyTorch's own operators were fitted on an H100: there, a call's time is the host's.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pycudaops.interop.torch.blur_pool import BlurPool
from pycudaops.interop.torch.image_operator import as_convolution_would
from pycudaops.interop.torch.interpolation import NEAREST_MODES, interpolate, result_sides

_Model = TypeVar("_Model", bound=nn.Module)

_LEAST_UPSAMPLED = 2**24  # elements of the result
_LEAST_BLURRED = 2**21  # elements of the input
# The compiler fuses the padding, and calls an operator of ours more slowly than its own.
_LEAST_BLURRED_COMPILED = 2**24

_MODULE_STATE = vars(nn.Module()).keys()
_PADDING_LAYERS = {nn.ReflectionPad2d: "reflect", nn.ReplicationPad2d: "replicate", nn.ZeroPad2d: "constant"}


class ConvertedUpsample(nn.Module):
    """A nearest `nn.Upsample`. PyTorch's compiler fuses its own operator with the next one, so there that is used."""

    size: Any
    scale_factor: Any
    mode: str
    align_corners: None
    recompute_scale_factor: bool | None

    def forward(self, input: Tensor) -> Tensor:
        function = interpolate if self._gains(input) else functional.interpolate
        return function(input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor)

    def _gains(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not isinstance(x, Tensor) or not x.is_cuda:
            return False
        sides = result_sides(x, self.size, self.scale_factor)
        if sides is None or x.shape[0] * x.shape[1] * sides[0] * sides[1] < _LEAST_UPSAMPLED:
            return False
        # At a factor that is not whole, PyTorch's gradient can differ from the true one, and a model's must not change.
        is_whole = sides[0] % x.shape[2] == sides[1] % x.shape[3] == 0 and np.all(
            np.mod(self.scale_factor or 1, 1) == 0
        )
        return bool(is_whole) or not x.requires_grad

    extra_repr = nn.Upsample.extra_repr


class ConvertedBlurPool(BlurPool):
    """timm's `BlurPool2d` or antialiased-cnns' `BlurPool`, with its `filt`."""

    filt: Tensor

    def forward(self, x: Tensor) -> Tensor:
        least = _LEAST_BLURRED_COMPILED if torch.compiler.is_compiling() else _LEAST_BLURRED
        if isinstance(x, Tensor) and x.is_cuda and x.ndim == 4 and x.numel() >= least:
            return super().forward(as_convolution_would(x))
        (top, bottom), (left, right) = self.padding
        channels = self.channels or x.shape[1]
        weights = self.filt if self.channels else self.filt.expand(channels, -1, -1, -1)
        padded = functional.pad(x, (left, right, top, bottom), self.pad_mode)
        return functional.conv2d(padded, weights, stride=self.stride, groups=channels)


def _taking_over(new: nn.Module, old: nn.Module) -> nn.Module:
    vars(new).update(item for item in list(vars(old).items()) if item[0] in _MODULE_STATE or not hasattr(new, item[0]))
    return new


def _blur_pool_for(old: Any, pad_mode: Any, pads: Any) -> nn.Module | None:
    """`pads` are in the order of `functional.pad`."""
    try:
        new = ConvertedBlurPool(old.channels, old.filt_size, old.stride, pad_mode, padding=(pads[2:], pads[:2]))
    except (TypeError, ValueError):
        return None
    # With one tap, antialiased-cnns slices and does not convolve, which autocast treats differently.
    is_same = old.filt_size > 1 and "filt" in old._buffers and not old.filt.requires_grad and new._is_own(old.filt)
    return _taking_over(new, old) if is_same else None


def _replacement(module: Any) -> nn.Module | None:
    kind = type(module)  # A subclass may compute something else, and so may a module with a `forward` of its own.
    origin = kind.__module__.partition(".")[0], kind.__name__
    if "forward" in vars(module):
        return None
    if kind in (nn.Upsample, nn.UpsamplingNearest2d) and module.mode in NEAREST_MODES:
        return _taking_over(ConvertedUpsample(), module)
    if origin == ("timm", "BlurPool2d"):
        return _blur_pool_for(module, getattr(module, "pad_mode", "reflect"), module.padding)
    if origin == ("antialiased_cnns", "BlurPool"):
        return _blur_pool_for(module, _PADDING_LAYERS.get(type(module.pad)), getattr(module.pad, "padding", None))
    return None


def convert(model: _Model) -> _Model:
    """Replace each nearest `nn.Upsample`, and each of timm's and antialiased-cnns' blur pools, and return `model`.

    Outputs, gradients and checkpoints stay the same. If `model` is itself such a module, its replacement is returned.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert: model is a {type(model).__name__}, but must be a torch.nn.Module")
    replacements: dict[int, Any] = {id(module): _replacement(module) for module in model.modules()}
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if (new := replacements.get(id(child))) is not None:
                parent._modules[name] = new
    return model if replacements[id(model)] is None else replacements[id(model)]
