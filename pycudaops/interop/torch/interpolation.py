"""`interpolate` with PyTorch's signature. All but the nearest enlargement of images is left to PyTorch's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pycudaops.interop.torch.binding import Binding, is_channels_last
from pycudaops.interop.torch.settings import NHWC, ImageSettings, Sides
from pycudaops.interop.torch.stand_in import FLOAT_TYPES, is_ours, is_recorded_for_any_size, scripted_as
from pycudaops.layers.resize import MAX_ROW, MAX_SIDE, Enlarge, Side

NEAREST_MODES = "nearest", "nearest-exact"

_PIXEL_TYPES = {torch.uint8, *FLOAT_TYPES}
_SMALL_RESULT = 128  # rows plus columns, up to which PyTorch's CPU takes the kernel that it has for channels_last


def _enlargement(
    small: Sides, big: Sides, layout: str, factor_y: float, factor_x: float, centred: bool, kernel: str
) -> Enlarge:
    """PyTorch's kernels differ in which pixels they pick, so `kernel` names the one to follow. A factor may be 0."""

    def side(small: int, big: int, factor: float) -> Side:
        if type(small) is not int or type(big) is not int:
            return Side(big, 1.0, centred)  # PyTorch's compiler asks only for shapes, which the step does not affect.
        is_shortcut = (
            big == small if kernel == "cuda" else kernel == "vectors" and not centred and big / small in (1, 2)
        )
        step = 1 / factor if factor and not is_shortcut else small / big
        return (
            Side(big, step, centred, "float64") if kernel == "float64" else Side(big, float(np.float32(step)), centred)
        )

    return Enlarge(side(small[0], big[0], factor_y), side(small[1], big[1], factor_x), layout)


_SETTINGS = ImageSettings("interpolate", "float factor_y, float factor_x, bool centred, str kernel", _enlargement)
_enlarge = Binding("enlarge", "interpolate", Enlarge, _SETTINGS).forward


def _kernel_for(x: Tensor, sides: Sides) -> str:
    if x.is_cuda:
        return "cuda"
    if sides[0] + sides[1] <= _SMALL_RESULT or (x.shape[1] > 3 and x.permute(NHWC).is_contiguous()):
        return "vectors"
    return "float64" if x.dtype == torch.float64 else "float32"


def _pair(value: Any, types: tuple[type, ...]) -> tuple[Any, Any] | None:
    pair = value if isinstance(value, (tuple, list)) else (value, value)
    return (pair[0], pair[1]) if len(pair) == 2 and type(pair[0]) in types and type(pair[1]) in types else None


def result_sides(x: Tensor, size: Any, scale_factor: Any) -> Sides | None:
    """Return None unless exactly one of `size` and `scale_factor` is given, in a usual way, for 4-D images."""
    if x.ndim != 4:
        return None
    if scale_factor is None:
        return _pair(size, (int, torch.SymInt))
    factors = _pair(scale_factor, (int, float))
    if size is not None or not factors or not (1 <= factors[0] <= MAX_SIDE and 1 <= factors[1] <= MAX_SIDE):
        return None
    return torch.sym_int(x.shape[2] * factors[0]), torch.sym_int(x.shape[3] * factors[1])  # type: ignore[no-untyped-call]


def _is_enlargement(x: Tensor, sides: Sides) -> bool:
    _, channels, rows, columns = x.shape
    fits = 0 < rows <= sides[0] <= MAX_SIDE and 0 < columns <= sides[1] <= MAX_SIDE
    return fits and 0 < channels * sides[1] <= MAX_ROW


@scripted_as("aten::__interpolate")
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`torch.nn.functional.interpolate`. The gradient is that of the pixels which were picked, at any factor."""
    is_nearest = mode in NEAREST_MODES and align_corners is None and not antialias and is_ours(input, _PIXEL_TYPES)
    sides = result_sides(input, size, scale_factor) if is_nearest and not is_recorded_for_any_size(input) else None
    if sides is None or (recompute_scale_factor and size is not None) or not _is_enlargement(input, sides):
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if torch.is_autocast_enabled("cuda") and input.is_cuda and input.dtype in (torch.float16, torch.bfloat16):
        input = input.float()  # as PyTorch's autocast does
    factors = (not recompute_scale_factor and _pair(scale_factor, (int, float))) or (0, 0)
    arguments = float(factors[0]), float(factors[1]), mode == "nearest-exact", _kernel_for(input, sides)
    y: Tensor = _enlarge(input, *sides, is_channels_last(input), False, *arguments)
    return y
