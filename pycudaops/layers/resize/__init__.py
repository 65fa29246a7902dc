"""Resizing in every mode of PyTorch's `interpolate`. The kernels are in cuda/resize."""

from dataclasses import KW_ONLY, dataclass
from math import floor
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import ArraySpec, Buffer, Checker, Layer, Op, Planner, accumulator_type, surely
from pycudaops.layers.image import SIDE_AXES, Volumes, infer_gradient, per_side, sides_of, with_sides
from pycudaops.layers.nearest_upsample import RepeatPixels, SumBlocks
from pycudaops.layers.resize.axis import Axis
from pycudaops.layers.resize.plan import plan_resize

NEAREST_MODES = "nearest", "nearest-exact"
SMOOTH_MODES = "linear", "cubic"
MODES = *NEAREST_MODES, *SMOOTH_MODES, "area"

MAX_SIDE = 2**30

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def pytorchs_mode(mode: str, sides: int) -> str:
    """Return PyTorch's name for a mode, which for the smooth ones says how many sides there are."""
    return ("", "bi", "tri")[sides - 1] + mode if mode in SMOOTH_MODES else mode


def scaled_side(side: int, scale: float) -> int:
    """`side` may be symbolic, and not every framework can multiply such a one by a fraction."""
    return side * int(scale) if scale == int(scale) else floor(side * scale)


@dataclass(frozen=True)
class _Resizing(Op):
    """What both passes share. The result's sides are `size`, or else they follow from `scale`."""

    size: tuple[int, ...] | None
    scale: tuple[float, ...] | None
    mode: str
    align_corners: bool
    antialias: bool
    layout: str
    _: KW_ONLY
    steps: tuple[float, ...] | None = None  # For a nearest mode, these replace PyTorch's, and are applied in float64.

    batch_axis = 0

    def resized_shape(self, x: ArraySpec) -> Shape:
        sides = sides_of(x, self.layout)
        resized = self.size or tuple(map(scaled_side, sides, self.scale or ()))
        if any(surely(side < 1) or surely(side > MAX_SIDE) for side in sides):
            raise ValueError(f"{x.name} has sides {sides}, but each must be from 1 to 2^30")
        if any(surely(side < 1) or surely(side > MAX_SIDE) for side in resized):
            cause = f"size is {self.size}" if self.size else f"scale {self.scale} makes {sides} into {resized}"
            raise ValueError(f"{cause}, but each side must be from 1 to 2^30")
        return with_sides(x.shape, self.layout, *resized)

    def _steps(self, inputs: Shape, outputs: Shape) -> list[float]:
        """Return the inputs from one output to the next, as PyTorch's CUDA kernels have them."""
        if self.align_corners:
            return [(given - 1) / max(made - 1, 1) * (made > 1) for given, made in zip(inputs, outputs, strict=True)]
        # The plain smooth modes ignore a scale that changes no side. For an image's nearest pixels, each side does so.
        is_each_alone = self.mode in NEAREST_MODES and len(inputs) == 2
        is_ignored = self.mode == "area" or (inputs == outputs and self.mode in SMOOTH_MODES and not self.antialias)
        scales = (0.0,) * len(inputs) if is_ignored or not self.scale else self.scale
        return [
            1 / scale if scale and not (is_each_alone and given == made) else given / made
            for given, made, scale in zip(inputs, outputs, scales, strict=True)
        ]

    def axes(self, input_shape: Shape, dtype: DType) -> list[Axis]:
        sides = SIDE_AXES[self.layout]
        inputs, outputs = input_shape[sides], self.resized_shape(ArraySpec(input_shape, dtype))[sides]
        precision = _FLOAT64 if self.steps else _FLOAT32 if self.mode in NEAREST_MODES else accumulator_type(dtype)
        options: dict[str, Any] = {"mode": self.mode, "align_corners": self.align_corners, "antialias": self.antialias}
        axes = []
        for given, made, step in zip(inputs, outputs, self.steps or self._steps(inputs, outputs), strict=True):
            # Only a direct call of a PyTorch operator can fail this. The kernels' tables count on it.
            if not 0 <= (made - 1) * step <= given:
                raise ValueError(f"a step of {step} does not take a side of {given} to one of {made}")
            axes.append(Axis.of(given, made, step, precision=precision, **options))
        return axes

    def whole_scale(self, axes: list[Axis]) -> tuple[int, ...] | None:
        """Return the factors, if this is `NearestUpsample`. Rounding can give a pixel one copy more than another."""
        if self.mode not in NEAREST_MODES or any(axis.outputs % axis.inputs for axis in axes):
            return None
        scale = tuple(axis.outputs // axis.inputs for axis in axes)
        for axis, copies in zip(axes, scale, strict=True):
            is_exact = axis.step * copies == 1 and copies.bit_count() == 1 and axis.outputs <= 2**23
            if not is_exact and not np.array_equal(axis.nearest(), np.arange(axis.outputs) // copies):
                return None
        return scale


@dataclass(frozen=True)
class ResampleGradient(_Resizing):
    input_shape: Shape

    def infer(self, dy: ArraySpec) -> ArraySpec:
        return infer_gradient(dy, self.input_shape, result_shape=self.resized_shape)

    def reference(self, dy: Array) -> Array:
        sums = dy.astype(accumulator_type(dy.dtype), copy=False)
        for number, axis in enumerate(self.axes(self.input_shape, dy.dtype), SIDE_AXES[self.layout].start):
            sums = axis.apply(sums, number, backward=True)
        return sums

    def plan(self, p: Planner, dy: Buffer, dx: Buffer) -> None:
        if scale := self.whole_scale(axes := self.axes(dx.shape, dx.dtype)):
            p.call(SumBlocks(scale, self.layout, dx.shape), dy, dx, blend=True)
        else:
            plan_resize(p, axes, self.layout, dy, dx, backward=True)


@dataclass(frozen=True)
class Resample(_Resizing):
    gradient = ResampleGradient
    linear = True
    adapts_layout = True

    def infer(self, x: ArraySpec) -> ArraySpec:
        if x.dtype != np.uint8 or self.mode not in NEAREST_MODES:
            x.require_float()
        return ArraySpec(self.resized_shape(x), x.dtype)

    def reference(self, x: Array) -> Array:
        for number, axis in enumerate(self.axes(x.shape, x.dtype), SIDE_AXES[self.layout].start):
            if self.mode in NEAREST_MODES:
                x = x.take(axis.nearest(), number)
            else:
                x = axis.apply(x.astype(axis.precision, copy=False), number, backward=False)
        return x

    def plan(self, p: Planner, x: Buffer, y: Buffer) -> None:
        axes = self.axes(x.shape, x.dtype)
        # That kernel is the faster only if its rows are whole vectors.
        if Volumes.of(y.shape, self.layout).length * x.itemsize % VECTOR_BYTES == 0 and (
            scale := self.whole_scale(axes)
        ):
            p.call(RepeatPixels(scale, self.layout), x, y, blend=True)
        else:
            plan_resize(p, axes, self.layout, x, y, backward=False)


class Resize(Layer[Resample]):
    """Resizes signals, images or volumes, with the coordinates and weights of PyTorch's `interpolate`.

    Give either the result's `size`, or the `scale` that multiplies the input's sides, rounded down. Each is one number,
    or one for each side. `mode` is `"nearest"`, `"nearest-exact"`, `"linear"`, `"cubic"` or `"area"`. `align_corners`
    and `antialias` are for `"linear"` and `"cubic"`. `bprop` uses no atomics, so it repeats to the bit.
    """

    def __init__(
        self,
        size: int | tuple[int, ...] | None = None,
        scale: float | tuple[float, ...] | None = None,
        *,
        mode: str = "linear",
        align_corners: bool = False,
        antialias: bool = False,
        layout: str = "NCHW",
    ) -> None:
        check = Checker(self)

        def check_size(name: str, value: Any) -> int:
            return check.integer(name, value, most=MAX_SIDE)

        self.layout = check.choice("layout", layout, SIDE_AXES)
        self.mode = check.choice("mode", mode, MODES)
        if (size is None) == (scale is None):
            raise ValueError(f"{check.owner}: size is {size!r} and scale is {scale!r}, but exactly one must be given")
        self.size = None if size is None else per_side(check, layout, "size", size, check_size)
        self.scale = None if scale is None else per_side(check, layout, "scale", scale, check.real)
        if not all(0 < each <= MAX_SIDE for each in self.scale or ()):
            raise ValueError(check.complaint("scale", scale, "positive, and at most 2^30"))
        self.align_corners = check.flag("align_corners", align_corners)
        self.antialias = check.flag("antialias", antialias)
        for name in ("align_corners", "antialias"):
            if getattr(self, name) and mode not in SMOOTH_MODES:
                raise ValueError(check.complaint(name, True, f"False, as the mode is {mode!r}"))
        super().__init__(Resample(self.size, self.scale, mode, self.align_corners, self.antialias, layout))
