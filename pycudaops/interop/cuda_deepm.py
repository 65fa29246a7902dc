"""Replaces the PyTorch extension `cuda_deepm` of NAVER's PUMP, on CUDA and CPU tensors.

A file `cuda_deepm.py` that holds `from pycudaops.interop.cuda_deepm import *` is all that its user adds. As in any
extension, no gradient is recorded.
"""

from functools import lru_cache
from typing import Any

from pycudaops.core.extras import needs_extra
from pycudaops.layers.aggregate import Aggregate
from pycudaops.layers.backtrack import Backtrack
from pycudaops.layers.channel_max_pool import ChannelMaxPool
from pycudaops.layers.merge_matches import MergeMatches
from pycudaops.layers.radial_mask import RadialMask

with needs_extra("torch", __name__):
    from torch import Tensor

__all__ = [
    "backward_agg_unpool",
    "forward_agg",
    "forward_pool_agg",
    "mask_correlations_radial",
    "max_pool3d",
    "merge_corres_one_side",
]


@lru_cache(maxsize=256, typed=True)  # A layer holds its compiled plans.
def _layer(kind: Any, **hyperparameters: object) -> Any:
    return kind(**hyperparameters)


def _number(value: Any) -> Any:
    """An extension takes a tensor of one element wherever it takes a number."""
    return value.item() if isinstance(value, Tensor) else value


def _written(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"cuda_deepm: {name} is a {type(tensor).__name__}, but must be a PyTorch tensor")
    return tensor.detach()


def _read(name: str, tensor: Tensor) -> Tensor:
    return _written(name, tensor).contiguous()


def _aggregate(level: int, norm: float, lower: Tensor, weights: Tensor | None, pool: bool) -> list[Tensor]:
    layer = _layer(Aggregate, level=_number(level), norm=_number(norm), pool=pool)
    given = None if weights is None else _read("weights", weights)
    return list(layer.fprop(_read("lower", lower), given, inference=True))


def forward_agg(level: int, norm: float, lower: Tensor, weights: Tensor | None = None) -> list[Tensor]:
    """Return `[upper, upper_weights]` of `Aggregate(level, norm=norm, pool=False)`."""
    return _aggregate(level, norm, lower, weights, pool=False)


def forward_pool_agg(level: int, norm: float, lower: Tensor, weights: Tensor | None = None) -> list[Tensor]:
    """Return `[upper, upper_weights]` of `Aggregate(level, norm=norm)`."""
    return _aggregate(level, norm, lower, weights, pool=True)


def backward_agg_unpool(level: int, upper: Tensor, lower: Tensor, exclude_borders: bool = True) -> None:
    """Update `lower` in place with `Backtrack`."""
    layer = _layer(Backtrack, level=_number(level), exclude_borders=bool(exclude_borders))
    layer.fprop(_read("upper", upper), _written("lower", lower))


def max_pool3d(tensor: Tensor, kernel_size: int, stride: int) -> list[Tensor]:
    """Return `[maxima, indices]` of `ChannelMaxPool`."""
    layer = _layer(ChannelMaxPool, kernel_size=_number(kernel_size), stride=_number(stride))
    return list(layer.fprop(_read("tensor", tensor), inference=True))


def merge_corres_one_side(corres: Tensor, offset: int, rot: Tensor, all_corres: Tensor, all_step: int) -> None:
    """Update `all_corres` in place with `MergeMatches`. A `rot` on the GPU is copied to the host, which waits."""
    layer = _layer(MergeMatches, offset=_number(offset), step=_number(all_step))
    layer.fprop(_read("corres", corres), _read("rot", rot).cpu().double(), _written("all_corres", all_corres))


def mask_correlations_radial(corr: Tensor, targets: Tensor, radius: float, alpha: float) -> None:
    """Update `corr` in place with `RadialMask(radius, strength=alpha)`."""
    layer, scores = _layer(RadialMask, radius=_number(radius), strength=_number(alpha)), _written("corr", corr)
    layer.fprop(scores, _read("targets", targets), out=scores, inference=True)
