"""One step up the correlation pyramid, and its gradient."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Checker, Layer, Op, Planner
from pycudaops.layers.aggregate.plan import Averaging
from pycudaops.layers.pyramid import reference
from pycudaops.layers.pyramid.level import AXES, Level, shape_above


@dataclass(frozen=True)
class _Aggregation(Op):
    """What both passes share."""

    level: int
    norm: float
    pool: bool

    def upper_shape(self, lower: ArraySpec, weights: ArraySpec | None) -> Shape:
        lower.require_axes(*AXES)
        if weights:
            weights.require_type(np.float32)
            weights.require_shape(lower.shape[:2], origin=lower)
        return shape_above(lower.shape, self.level, self.pool)

    def geometry(self, lower: Shape) -> Level:
        return Level.above(lower, self.level, self.pool)


@dataclass(frozen=True)
class AverageGradient(_Aggregation):
    input_shape: Shape

    def infer(self, dupper: ArraySpec, lower: ArraySpec | None = None, weights: ArraySpec | None = None) -> ArraySpec:
        dupper.require_float()
        dlower = ArraySpec(self.input_shape, dupper.dtype, "input_shape")
        dupper.require_shape(self.upper_shape(dlower, weights), origin=dlower)
        if self.pool:
            if lower is None:
                raise ValueError("bprop needs lower: give it, or call fprop first")
            dupper.require_type(lower.dtype)
            lower.require_shape(dlower.shape, origin=dlower)
        return dlower

    def reference(self, dupper: Array, lower: Array | None, weights: Array | None) -> Array:
        level = self.geometry(self.input_shape)
        return reference.aggregate_gradient(level, self.norm, dupper, lower if self.pool else None, weights)

    def plan(self, p: Planner, dupper: Buffer, lower: Buffer | None, weights: Buffer | None, dlower: Buffer) -> None:
        Averaging(p, self.geometry(dlower.shape), self.norm, dupper, weights, dlower).backward(lower)


@dataclass(frozen=True)
class Average(_Aggregation):
    results = ("upper", "upper_weights")
    gradient = AverageGradient

    def infer(self, lower: ArraySpec, weights: ArraySpec | None = None) -> tuple[ArraySpec, ArraySpec]:
        lower.require_float()
        shape = self.upper_shape(lower, weights)
        return ArraySpec(shape, lower.dtype), ArraySpec(shape[:2], np.float32)

    def reference(self, lower: Array, weights: Array | None) -> tuple[Array, Array]:
        return reference.aggregate(self.geometry(lower.shape), self.norm, lower, weights)

    def plan(self, p: Planner, lower: Buffer, weights: Buffer | None, upper: Buffer, upper_weights: Buffer) -> None:
        Averaging(p, self.geometry(lower.shape), self.norm, lower, weights, upper).forward(upper_weights)


class Aggregate(Layer[Average]):
    """Makes `level` of the pyramid from the volume below: each score is a weighted mean of four children.

    With `pool`, a child is the maximum of a 3 x 3 window, and the maps halve. `norm` says how far a cell with missing
    children makes up for them: fully at 1, and not at all at 0.
    """

    def __init__(self, level: int, *, norm: float = 0.9, pool: bool = True) -> None:
        check = Checker(self)
        self.level = check.integer("level", level)
        self.norm = check.magnitude("norm", norm)
        self.pool = check.flag("pool", pool)
        super().__init__(Average(self.level, self.norm, self.pool))
        if not self.pool:
            del self._kept["lower"]  # A volume can take gigabytes, and then only its shape matters.

    def fprop(
        self, lower: Any, weights: Any = None, *, out: tuple[Any, Any] | None = None, inference: bool = False
    ) -> tuple[Any, Any]:
        """Return the upper volume and its weights. `weights` are float32 (H1, W1), and by default ones."""
        results: tuple[Any, Any] = self._fprop((lower, weights), out, 1.0, 0.0, inference)
        return results

    def bprop(
        self,
        dupper: Any,
        *,
        lower: Any = None,
        weights: Any = None,
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        input_shape: Shape | None = None,
    ) -> Any:
        """Return `out = alpha * dlower + beta * out`, where `dlower` is the gradient with respect to `lower`.

        Given `lower`, no `weights` means ones. Otherwise both are by default those of the last `fprop`. Without
        pooling, only the shape of `lower` matters.
        """
        if lower is None:
            weights = self._last.values.get("weights") if weights is None else weights
            lower = self._recall("lower") if self.pool else None
        if lower is not None and input_shape is None:
            shape = self._shape_of(lower, "lower")
        else:
            shape = self._find_input_shape(input_shape, out, dupper)
        return self._backward_for(shape).call((dupper, lower if self.pool else None, weights), out, alpha, beta)[0]
