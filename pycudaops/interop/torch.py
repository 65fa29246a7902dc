"""The layers as `torch.nn.Module`s, on CUDA and CPU tensors of any strides. They keep no state."""

import json
from typing import Any

from pycudaops.core.extras import needs_extra
from pycudaops.layers import (
    aggregate,
    argsort,
    blur_pool,
    channel_max_pool,
    gaussian_pool,
    nearest_upsample,
    radial_mask,
)
from pycudaops.layers.base import Layer

with needs_extra("torch", __name__):
    import torch
    from torch import Tensor

from pycudaops.interop import torch_rules as rules

__all__ = ["Aggregate", "Argsort", "BlurPool", "ChannelMaxPool", "GaussianPool", "NearestUpsample", "RadialMask"]


class _Module(torch.nn.Module):
    """Pickles hold `_settings` and the hyperparameters, which are attributes as they are on the layer."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.__dict__.update(layer.__getstate__())
        self._settings = json.dumps(layer.__getstate__())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in json.loads(self.__dict__.get("_settings", "{}")):
            raise AttributeError(f"{type(self).__name__}: {name} cannot be changed. Make a new module")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in json.loads(self._settings))

    def _refuse_gradient(self, name: str, tensor: Tensor | None) -> None:
        if isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{type(self).__name__}: {name} requires a gradient, but gets none. Give {name}.detach()")


class _ImageModule(_Module):
    layout: str

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._channels_last_settings = json.dumps(layer.__getstate__() | {"layout": "channels_last"})

    def _resample(self, operator: Any, x: Tensor) -> Tensor:
        last = self.layout == "NCHW" and isinstance(x, Tensor) and x.ndim == 4 and x.stride(1) == 1 and x.stride(3) > 1
        y: Tensor = operator(x, self._channels_last_settings if last else self._settings)
        return y


class GaussianPool(_ImageModule):
    """`pycudaops.GaussianPool`."""

    def __init__(
        self,
        window: int | tuple[int, int],
        stride: int | tuple[int, int] | None = None,
        padding: int | tuple[int, int] | tuple[tuple[int, int], tuple[int, int]] = 0,
        *,
        sigma: float | tuple[float, float] = 1.0,
        mean: float | tuple[float, float] = 0.0,
        normalize: str | None = "l1",
        padding_mode: str = "zeros",
        layout: str = "NCHW",
    ) -> None:
        super().__init__(
            gaussian_pool.GaussianPool(
                window,
                stride,
                padding,
                sigma=sigma,
                mean=mean,
                normalize=normalize,
                padding_mode=padding_mode,
                layout=layout,
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._resample(rules.gaussian_pool.apply, x)


class NearestUpsample(_ImageModule):
    """`pycudaops.NearestUpsample`."""

    def __init__(self, scale: int | tuple[int, int] = 2, *, layout: str = "NCHW") -> None:
        super().__init__(nearest_upsample.NearestUpsample(scale, layout=layout))

    def forward(self, x: Tensor) -> Tensor:
        return self._resample(rules.nearest_upsample.apply, x)


class BlurPool(_ImageModule):
    """The anti-aliased downsampling of antialiased-cnns and timm: a binomial blur, and then a stride.

    The padding is `(filt_size - 1) // 2` before and `filt_size // 2` after. Any number of channels works: `channels` is
    only compared with a checkpoint's `filt`, which may be present if it holds this filter. timm's models pass
    `device` and `dtype`, which have no effect.
    """

    filt_size: int
    stride: int
    pad_mode: str

    def __init__(
        self,
        channels: int | None = None,
        filt_size: int = 3,
        stride: int = 2,
        pad_mode: str = "reflect",
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        layer = blur_pool.BlurPool(filt_size, stride, pad_mode)
        super().__init__(layer)
        self.channels = None if channels is None else layer._check.integer("channels", channels)

    def extra_repr(self) -> str:
        return f"channels={self.channels}, filt_size={self.filt_size}, stride={self.stride}, pad_mode={self.pad_mode!r}"

    def forward(self, x: Tensor) -> Tensor:
        return self._resample(rules.blur_pool.apply, x)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        # PyTorch hands over a copy of the checkpoint's dictionary, and the list of errors last.
        if (filt := state_dict.pop(prefix + "filt", None)) is not None and not self._is_own(filt):
            others[-1].append(f"{prefix}filt, of shape {tuple(filt.shape)}, is not the filter of {self}")
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _is_own(self, filt: Tensor) -> bool:
        if filt.shape[1:] != (1, self.filt_size, self.filt_size) or len(filt) not in (1, self.channels or len(filt)):
            return False
        taps = torch.tensor(rules.blur_pool.layer(self._settings).taps, device=filt.device)
        return filt.is_meta or torch.allclose(
            filt.float(), taps.outer(taps).float(), rtol=2**-7, atol=1e-7
        )  # as bfloat16


class Argsort(_Module):
    """`pycudaops.Argsort`. It returns the values and their int32 indices."""

    def __init__(self, k: int | None = None, *, descending: bool = False) -> None:
        super().__init__(argsort.Argsort(k, descending=descending))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = rules.argsort.apply(x, self._settings)
        return values, indices


class ChannelMaxPool(_Module):
    """`pycudaops.ChannelMaxPool`. It returns the maxima and their int64 indices."""

    def __init__(self, kernel_size: int, stride: int | None = None) -> None:
        super().__init__(channel_max_pool.ChannelMaxPool(kernel_size, stride))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        maxima, indices = rules.channel_max_pool.apply(x, self._settings)
        return maxima, indices


class Aggregate(_Module):
    """`pycudaops.Aggregate`. It returns the upper volume and its weights. Weights have no gradient."""

    def __init__(self, level: int, *, norm: float = 0.9, pool: bool = True) -> None:
        super().__init__(aggregate.Aggregate(level, norm=norm, pool=pool))

    def forward(self, lower: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        self._refuse_gradient("weights", weights)
        upper, upper_weights = rules.aggregate.apply(lower, weights, self._settings)
        return upper, upper_weights


class RadialMask(_Module):
    """`pycudaops.RadialMask`. Targets have no gradient."""

    def __init__(self, radius: float, *, strength: float = 1.0) -> None:
        super().__init__(radial_mask.RadialMask(radius, strength=strength))

    def forward(self, corr: Tensor, targets: Tensor) -> Tensor:
        self._refuse_gradient("targets", targets)
        masked: Tensor = rules.radial_mask.apply(corr, targets, self._settings)
        return masked
