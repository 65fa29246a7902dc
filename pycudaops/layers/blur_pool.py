"""Pooling with binomial weights, which is what `pycudaops.interop.torch.BlurPool` runs."""

from math import comb
from typing import Any

from pycudaops.extend import Checker, Layer
from pycudaops.layers.image import SIDE_AXES
from pycudaops.layers.pooling import VOLUME_LAYOUTS, Pool, check_padding
from pycudaops.layers.pooling.reference import AxisFilter

_MAX_SIZE = 1024

_MODES = {"reflect": "reflect", "replicate": "replicate", "zeros": "zeros"}
_MODES |= {"constant": "zeros", "zero": "zeros", "refl": "reflect", "repl": "replicate"}  # timm's, antialiased-cnns'


class BlurPool(Layer[Pool]):
    def __init__(
        self,
        filt_size: int = 3,
        stride: int = 2,
        pad_mode: str = "reflect",
        layout: str = "NCHW",
        *,
        padding: Any = None,
    ) -> None:
        check = Checker(self)
        self.layout = check.choice("layout", layout, SIDE_AXES)
        self.filt_size = size = check.integer("filt_size", filt_size, most=_MAX_SIZE)
        self.stride = check.integer("stride", stride)
        self.pad_mode = check.choice("pad_mode", pad_mode, _MODES)
        self.taps = tuple(comb(size - 1, k) / 2 ** (size - 1) for k in range(size))
        self.padding = None if padding is None else check_padding(check, layout, padding)
        if self.padding and max(map(max, self.padding)) > _MAX_SIZE:
            raise ValueError(check.complaint("padding", padding, f"at most {_MAX_SIZE}"))
        both_ends = self.padding or [((size - 1) // 2, size // 2)] * (len(layout) - 2)
        filters = tuple(AxisFilter(self.taps, self.stride, *ends, _MODES[pad_mode]) for ends in both_ends)
        super().__init__(Pool(filters, layout, takes_volumes=layout in VOLUME_LAYOUTS and len(set(both_ends)) == 1))
