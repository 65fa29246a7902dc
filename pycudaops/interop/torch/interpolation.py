"""`interpolate` with PyTorch's signature. Wrong calls, and those that our kernels do not take, go to PyTorch."""

from collections.abc import Sequence
from math import floor, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pycudaops.interop.torch import stand_in
from pycudaops.interop.torch.binding import Binding, is_channels_last
from pycudaops.interop.torch.settings import ImageSettings, Sides
from pycudaops.interop.torch.stand_in import FLOAT_TYPES, as_int, is_ours, is_recorded_for_any_size, scripted_as
from pycudaops.layers.resize import MAX_SIDE, MODES, NEAREST_MODES, SMOOTH_MODES, Resample, pytorchs_mode

_NAME = "interpolate"
_NEAREST_TYPES = {torch.uint8, *FLOAT_TYPES}
_NARROW_TYPES = torch.float16, torch.bfloat16

# Our name for each mode, by PyTorch's name and the tensor's axes. PyTorch has the cubic one only for images.
_MODES = {(pytorchs_mode(mode, n), n + 2): mode for mode in MODES for n in (1, 2, 3) if mode != "cubic" or n == 2}


def _resizing(given: Sides, made: Sides, layout: str, *settings: Any) -> Resample:
    """The factors are 0 if the call gave a size. Under PyTorch's compiler they may be symbolic, as sides may."""
    *factors, mode, align_corners, antialias = settings
    return Resample(made, tuple(factors[-len(made) :]), mode, align_corners, antialias, layout)


_PARAMETERS = "float factor_z, float factor_y, float factor_x, str mode, bool align_corners, bool antialias"
_SETTINGS = ImageSettings(_NAME, _PARAMETERS, _resizing, sides=("planes", "rows", "columns"))
_resize = Binding(_NAME, _NAME, Resample, _SETTINGS).forward


def _stored_op(
    given: Sides, made: Sides, layout: str, factor_y: float, factor_x: float, centred: bool, kernel: str
) -> Resample:
    """PyTorch's kernels differ in which pixels they pick, so `kernel` names the one to follow. A factor may be 0."""

    def step(small: int, big: int, factor: float) -> float:
        if type(small) is not int or type(big) is not int:
            return 1.0  # PyTorch's compiler asks only for shapes, which the step does not affect.
        is_shortcut = (
            big == small if kernel == "cuda" else kernel == "vectors" and not centred and big / small in (1, 2)
        )
        exact = 1 / factor if factor and not is_shortcut else small / big
        return exact if kernel == "float64" else float(np.float32(exact))

    steps = tuple(map(step, given, made, (factor_y, factor_x)))
    return Resample(made, None, NEAREST_MODES[centred], False, False, layout, steps=steps)


# Programs that 0.2.0 exported call this operator.
_STORED_PARAMETERS = "float factor_y, float factor_x, bool centred, str kernel"
Binding("enlarge", _NAME, Resample, ImageSettings(_NAME, _STORED_PARAMETERS, _stored_op))


def _per_side(value: Any, count: int, types: tuple[type, ...]) -> Sequence[Any] | None:
    if type(value) in types:
        return [value] * count
    values = [as_int(each) for each in (value if isinstance(value, (tuple, list)) else [value] * count)]
    return values if len(values) == count and all(type(each) in types for each in values) else None


def sides_and_factors(shape: Sequence[int], size: Any, scale_factor: Any) -> tuple[Any, Sequence[Any]]:
    """The sides are None unless exactly one of `size` and `scale_factor` is given, in a usual way."""
    if scale_factor is None:
        return _per_side(size, len(shape) - 2, (int, torch.SymInt)), ()
    factors = _per_side(scale_factor, len(shape) - 2, (int, float, np.float64))
    if size is not None or not factors or not all(0 < factor <= MAX_SIDE for factor in factors):
        return None, ()
    return [floor(shape[2 + i] * factor) for i, factor in enumerate(factors)], factors


def _our_mode(x: Any, mode: Any, align_corners: Any, antialias: Any) -> str | None:
    """Return None unless our kernels take `x` with these arguments, and PyTorch allows them."""
    ours = _MODES.get((mode, x.ndim)) if stand_in.is_on_a_card(x) and type(mode) is str else None
    if ours is None or not is_ours(x, _NEAREST_TYPES if ours in NEAREST_MODES else FLOAT_TYPES):
        return None
    is_smooth = ours in SMOOTH_MODES
    is_aligned_well = align_corners is None or (is_smooth and type(align_corners) is bool)
    is_allowed = is_aligned_well and (not antialias or (is_smooth and x.ndim == 4))
    return ours if is_allowed and not is_recorded_for_any_size(x) else None


def _fits(shape: Sequence[int], sides: Sequence[int], mode: str) -> bool:
    if mode == "area" and prod(sides) == 1:
        return False  # That is a mean, which PyTorch's reduction shares among many more threads.
    return shape[1] > 0 and all(0 < side <= MAX_SIDE for side in (*shape[2:], *sides))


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
    """`torch.nn.functional.interpolate`. On a CUDA tensor its gradient is the true one, and repeats to the bit."""
    ours = _our_mode(input, mode, align_corners, antialias)
    sides, factors = sides_and_factors(input.shape, size, scale_factor) if ours else (None, ())
    if not (ours and sides) or (recompute_scale_factor and size is not None) or not _fits(input.shape, sides, ours):
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if torch.is_autocast_enabled("cuda") and input.is_cuda and input.dtype in _NARROW_TYPES and ours != "area":
        input = input.float()  # as PyTorch's autocast does
    # PyTorch's results keep their channels last, except for the areas of a volume.
    keeps_layout = is_channels_last(input) and not (ours == "area" and input.ndim == 5)
    factors = (0.0, 0.0, 0.0, *map(float, () if recompute_scale_factor else factors))[-3:]
    parameters = *factors, ours, bool(align_corners), bool(antialias)
    y: Tensor = _resize(input, *(1, 1, *sides)[-3:], keeps_layout, False, *parameters)
    return y
