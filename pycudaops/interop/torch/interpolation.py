"""`interpolate` with PyTorch's signature. Wrong calls, and those that our kernels do not take, go to PyTorch."""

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
Binding(
    "enlarge",
    _NAME,
    Resample,
    ImageSettings(_NAME, "float factor_y, float factor_x, bool centred, str kernel", _stored_op),
)


def _per_side(value: Any, count: int, types: tuple[type, ...]) -> list[Any] | None:
    values = value if isinstance(value, (tuple, list)) else [value] * count
    values = [each if type(each) in types else as_int(each) for each in values]
    return values if len(values) == count and all([type(each) in types for each in values]) else None  # noqa: C419


def _factors(x: Tensor, scale_factor: Any) -> list[Any] | None:
    return _per_side(scale_factor, x.ndim - 2, (int, float, np.float64))


def result_sides(x: Tensor, size: Any, scale_factor: Any) -> list[int] | None:
    """Return None unless exactly one of `size` and `scale_factor` is given, in a usual way."""
    if scale_factor is None:
        return _per_side(size, x.ndim - 2, (int, torch.SymInt))
    factors = _factors(x, scale_factor)
    if size is not None or not factors or not all([0 < factor <= MAX_SIDE for factor in factors]):  # noqa: C419
        return None
    return [torch.sym_int(x.shape[2 + i] * factor) for i, factor in enumerate(factors)]  # type: ignore[no-untyped-call]


def _our_mode(x: Any, mode: Any, align_corners: Any, antialias: Any) -> str | None:
    """Return None unless our kernels take `x` with these arguments, and PyTorch allows them."""
    ours = _MODES.get((mode, x.ndim)) if stand_in.is_on_a_card(x) and type(mode) is str else None
    if ours is None or not is_ours(x, _NEAREST_TYPES if ours in NEAREST_MODES else FLOAT_TYPES):
        return None
    is_smooth = ours in SMOOTH_MODES
    is_aligned_well = align_corners is None or (is_smooth and type(align_corners) is bool)
    is_allowed = is_aligned_well and (not antialias or (is_smooth and x.ndim == 4))
    return ours if is_allowed and not is_recorded_for_any_size(x) else None


def _fits(x: Tensor, sides: list[int], mode: str) -> bool:
    if mode == "area" and all([side == 1 for side in sides]):  # noqa: C419
        return False  # That is a mean, which PyTorch's reduction shares among many more threads.
    return x.shape[1] > 0 and all([0 < side <= MAX_SIDE for side in (*x.shape[2:], *sides)])  # noqa: C419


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
    sides = result_sides(input, size, scale_factor) if ours else None
    if not (ours and sides) or (recompute_scale_factor and size is not None) or not _fits(input, sides, ours):
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    is_narrow = input.dtype in (torch.float16, torch.bfloat16)
    if is_narrow and ours != "area" and input.is_cuda and torch.is_autocast_enabled("cuda"):
        input = input.float()  # as PyTorch's autocast does
    factors = [] if recompute_scale_factor or scale_factor is None else _factors(input, scale_factor) or []
    factors = [0.0, 0.0, 0.0, *map(float, factors)][-3:]
    # PyTorch's results keep their channels last, except for the areas of a volume.
    keeps_layout = is_channels_last(input) and not (ours == "area" and input.ndim == 5)
    y: Tensor = _resize(
        input, *[1, 1, *sides][-3:], keeps_layout, False, *factors, ours, bool(align_corners), bool(antialias)
    )
    return y
