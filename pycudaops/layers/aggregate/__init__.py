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
            weights.require_float()
            weights.require_shape(lower.shape[:2], origin=lower)
        return shape_above(lower.shape, self.level, self.pool)

    def geometry(self, lower: Shape) -> Level:
        return Level.above(lower, self.level, self.pool)

    def averaging(self, p: Planner, lower: Shape, source: Buffer, weights: Buffer | None, result: Buffer) -> Averaging:
        return Averaging(p, self.geometry(lower), self.norm, source, weights and p.as_type(weights, np.float32), result)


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
        self.averaging(p, dlower.shape, dupper, weights, dlower).backward(lower)


@dataclass(frozen=True)
class AverageTangent(_Aggregation):
    """The transpose of `AverageGradient`. It averages `dlower` at the places where `lower` wins its windows."""

    def infer(self, dlower: ArraySpec, lower: ArraySpec | None = None, weights: ArraySpec | None = None) -> ArraySpec:
        dupper = ArraySpec(self.upper_shape(dlower, weights), dlower.dtype, "dlower")
        AverageGradient(self.level, self.norm, self.pool, dlower.shape).infer(dupper, lower, weights)
        return dupper

    def reference(self, dlower: Array, lower: Array | None, weights: Array | None) -> Array:
        level = self.geometry(dlower.shape)
        values = dlower if lower is None or not self.pool else reference.at_winners(level, lower, dlower)
        return reference.average(level, self.norm, values, weights)[0]

    def plan(self, p: Planner, dlower: Buffer, lower: Buffer | None, weights: Buffer | None, dupper: Buffer) -> None:
        self.averaging(p, dlower.shape, dlower, weights, dupper).tangent(lower)


@dataclass(frozen=True)
class Average(_Aggregation):
    results = ("upper", "upper_weights")
    constant_results = ("upper_weights",)
    gradient = AverageGradient
    tangent = AverageTangent

    @property
    def gradient_ignores(self) -> tuple[str, ...]:
        """Without pooling only the shape of `lower` matters, and the volume itself can take gigabytes."""
        return () if self.pool else ("lower",)

    def infer(self, lower: ArraySpec, weights: ArraySpec | None = None) -> tuple[ArraySpec, ArraySpec]:
        lower.require_float()
        shape = self.upper_shape(lower, weights)
        return ArraySpec(shape, lower.dtype), ArraySpec(shape[:2], np.float32)

    def reference(self, lower: Array, weights: Array | None) -> tuple[Array, Array]:
        return reference.aggregate(self.geometry(lower.shape), self.norm, lower, weights)

    def plan(self, p: Planner, lower: Buffer, weights: Buffer | None, upper: Buffer, upper_weights: Buffer) -> None:
        self.averaging(p, lower.shape, lower, weights, upper).forward(upper_weights)


class Aggregate(Layer[Average]):
    """Makes `level` of the pyramid from the volume below: each score is a weighted mean of four children.

    With `pool`, a child is the maximum of a 3 x 3 window, and the maps halve. `norm` says how far a cell with missing
    children makes up for them: fully at 1, and not at all at 0.

    `fprop(lower, weights=None)` returns the upper volume and its weights. `weights` are (H1, W1), and by default ones.
    """

    def __init__(self, level: int, *, norm: float = 0.9, pool: bool = True) -> None:
        check = Checker(self)
        self.level = check.integer("level", level)
        self.norm = check.magnitude("norm", norm)
        self.pool = check.flag("pool", pool)
        super().__init__(Average(self.level, self.norm, self.pool))

    def default_input_shape(self, dy: Any) -> Shape:
        try:
            return super().default_input_shape(dy)
        except ValueError:
            if not self.pool:
                raise
        raise ValueError("Aggregate: bprop needs lower: give it, or call fprop first")  # A shape would not be enough.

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
            given = {} if weights is None else {"weights": weights}
        else:
            given = {"lower": lower if self.pool else None, "weights": weights}
            input_shape = self._traits(lower, "lower").shape if input_shape is None else input_shape
        return super().bprop(dupper, out=out, alpha=alpha, beta=beta, input_shape=input_shape, wanted=None, **given)
