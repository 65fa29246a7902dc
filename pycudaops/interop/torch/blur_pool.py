"""`BlurPool`, whose arguments and checkpoints are those of other libraries' modules."""

from typing import Any

import torch
from torch import Tensor

from pycudaops.extend import Checker
from pycudaops.interop.torch.modules import ImageModule, bind
from pycudaops.layers import blur_pool


class BlurPool(ImageModule):
    """The anti-aliased downsampling of antialiased-cnns and timm: a binomial blur, and then a stride.

    `padding` is given as `GaussianPool`'s is, and is by default `(filt_size - 1) // 2` before and `filt_size // 2`
    after. Any number of channels works: `channels` is only compared with a checkpoint's `filt`, which may be present if
    it holds this filter. timm's models pass `device` and `dtype`, which have no effect.
    """

    __module__ = "pycudaops.interop.torch"  # Pickles name it there.
    _layer_class, _binding = blur_pool.BlurPool, bind(blur_pool.BlurPool)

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
        super().__init__(blur_pool.BlurPool(filt_size, stride, pad_mode, padding=padding))
        self.channels = None if channels is None else Checker(self).integer("channels", channels)

    def extra_repr(self) -> str:
        shown = ("channels", "filt_size", "stride", "pad_mode", *["padding"] * (self.padding is not None))
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        # PyTorch hands over a copy of the checkpoint's dictionary, and the list of errors last.
        if (filt := state_dict.get(prefix + "filt")) is not None and not self._is_own(filt):
            others[-1].append(f"{prefix}filt, of shape {tuple(filt.shape)}, is not the filter of {self}")
        if "filt" not in self._buffers.keys() - self._non_persistent_buffers_set:
            state_dict.pop(prefix + "filt", None)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _is_own(self, filt: Tensor) -> bool:
        if filt.shape[1:] != (1, self.filt_size, self.filt_size) or len(filt) not in (1, self.channels or len(filt)):
            return False
        taps = torch.tensor(self._binding.layer(self._settings).taps, device=filt.device)
        # The checkpoint may have been rounded to bfloat16.
        return filt.is_meta or torch.allclose(filt.float(), taps.outer(taps).float(), rtol=2**-7, atol=1e-7)
