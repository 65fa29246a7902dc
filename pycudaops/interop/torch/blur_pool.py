"""`BlurPool`, whose arguments and checkpoints are those of other libraries' modules."""

from math import comb
from typing import Any

import torch
from torch import Tensor

from pycudaops.extend import Checker
from pycudaops.interop.torch.modules import LayerBinding, LayerModule
from pycudaops.layers import blur_pool


class BlurPool(LayerModule):
    """The anti-aliased downsampling of antialiased-cnns and timm: a binomial blur, and then a stride.

    It takes images or volumes. `padding` is given as `GaussianPool`'s is, and is by default `(filt_size - 1) // 2`
    before and `filt_size // 2` after. Any number of channels works: `channels` is only compared with a checkpoint's
    `filt`, which may be present if it holds this filter. timm's models pass `device` and `dtype`, which have no effect.
    """

    __module__ = "pycudaops.interop.torch"  # Pickles name it there.
    _layer_class, _binding = blur_pool.BlurPool, LayerBinding(blur_pool.BlurPool)

    filt_size: int
    stride: int
    pad_mode: str
    padding: Any

    def __init__(
        self,
        channels: int | None = None,
        filt_size: int = 3,
        stride: int = 2,
        pad_mode: str = "reflect",
        *,
        padding: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        layout = "NCDHW" if isinstance(padding, tuple | list) and len(padding) == 3 else "NCHW"
        super().__init__(blur_pool.BlurPool(filt_size, stride, pad_mode, layout, padding=padding))
        self.channels = None if channels is None else Checker(self).integer("channels", channels)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self._call_operator(x)
        return y

    def extra_repr(self) -> str:
        shown = ("channels", "filt_size", "stride", "pad_mode", *["padding"] * (self.padding is not None))
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        # PyTorch hands over a copy of the checkpoint's dictionary, and the list of errors last.
        if (filt := state_dict.get(prefix + "filt")) is not None and not self.is_own_filter(filt, torch.bfloat16):
            others[-1].append(f"{prefix}filt, of shape {tuple(filt.shape)}, is not the filter of {self}")
        state_dict.pop(prefix + "filt", None)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def is_own_filter(self, filt: Tensor, rounded_to: torch.dtype) -> bool:
        """Whether another library's weights for a convolution are our filter, for each channel."""
        if filt.shape[1:] != (1, self.filt_size, self.filt_size) or len(filt) not in (1, self.channels or len(filt)):
            return False
        return filt.is_floating_point() and (filt.is_meta or bool(self.holds_own_taps(filt, rounded_to)))

    def holds_own_taps(self, filt: Tensor, rounded_to: torch.dtype) -> Tensor:
        """The same for their values alone, as a tensor, so that a compiled graph can check it."""
        size = self.filt_size
        taps = torch.tensor(
            [comb(size - 1, k) / 2 ** (size - 1) for k in range(size)], dtype=torch.float32, device=filt.device
        )
        tolerance = max(torch.finfo(rounded_to).eps, 1e-6)
        return torch.isclose(filt.float(), taps.outer(taps), rtol=tolerance, atol=1e-7).all()
