"""One step up the correlation pyramid, and its gradient."""

from functools import partial
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.layers.base import Layer, Result, Task
from pycudaops.layers.pyramid import aggregate_plans, definition
from pycudaops.layers.pyramid.level import AXES, Level
from pycudaops.runtime.arrays import Form, View, view


def _gradient(level: Level, norm: float, dupper: Array, *others: Array) -> Array:
    lower, weights, *_ = (*others, None) if level.pool else (None, *others, None)
    return definition.aggregate_gradient(level, norm, dupper, lower, weights)


class Aggregate(Layer):
    """Makes `level` of the pyramid from the volume below: each score is a weighted mean of four children.

    With `pool`, a child is the maximum of a 3 x 3 window, and the maps halve. `norm` says how far a cell with missing
    children makes up for them: fully at 1, and not at all at 0.
    """

    def __init__(self, level: int, *, norm: float = 0.9, pool: bool = True) -> None:
        super().__init__()
        self.level = self._check.integer("level", level)
        self.norm = self._check.magnitude("norm", norm)
        self.pool = self._check.flag("pool", pool)
        self._last: tuple[Any, Any] = None, None  # the `lower` and `weights` of the last `fprop`

    def fprop(
        self, lower: Any, weights: Any = None, *, out: tuple[Any, Any] | None = None, inference: bool = False
    ) -> tuple[Any, Any]:
        """Return the upper volume and its weights. `weights` are float32 (H1, W1), and by default ones."""
        views = view(lower, self._name, "lower"), *self._view_weights(weights)
        upper, upper_weights = self._call(Aggregate._forward, None, views, self._pair(out))
        if not inference:
            self._input_shape, self._last = views[0].form.shape, (lower if self.pool else None, weights)
        return out if isinstance(out, tuple) else (upper, upper_weights)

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
        gradient = view(dupper, self._name, "dupper")
        if lower is None:
            lower, weights = self._last[0], self._last[1] if weights is None else weights
        if lower is None and self.pool:
            raise ValueError(f"{self._name}: bprop needs lower: give it, or call fprop first")
        scores = () if lower is None else (view(lower, self._name, "lower"),)
        if scores and input_shape is None:
            origin = "lower", scores[0].form.shape
        else:
            origin = self._find_input_shape(input_shape, out, gradient.form.shape)
        views = gradient, *(scores if self.pool else ()), *self._view_weights(weights)
        return self._call(Aggregate._backward, origin, views, (out,), alpha, beta)[0]

    def _view_weights(self, weights: Any) -> tuple[View, ...]:
        return () if weights is None else (view(weights, self._name, "weights"),)

    def _level(self, origin: tuple[str, Shape], weights: Form | None) -> Level:
        self._require_axes(*origin, *AXES)
        if weights:
            self._require_type("weights", weights, np.float32)
            self._require_shape("weights", weights, origin[1][:2], origin)
        return Level.above(origin[1], self.level, self.pool)

    def _forward(self, _: None, blend: bool, lower: Form, weights: Form | None = None) -> Task:
        self._require_float("lower", lower)
        level = self._level(("lower", lower.shape), weights)
        return Task(
            {"lower": lower} | ({"weights": weights} if weights else {}),
            (Result(level.upper, lower.dtype), Result(level.upper[:2], np.dtype(np.float32))),
            partial(definition.aggregate, level, self.norm),
            partial(aggregate_plans.plan_forward, level, self.norm),
        )

    def _backward(self, origin: tuple[str, Shape], blend: bool, *arrays: Form) -> Task:
        names = ("dupper", "lower", "weights") if self.pool else ("dupper", "weights")
        inputs, dupper = dict(zip(names, arrays, strict=False)), arrays[0]
        self._require_float("dupper", dupper)
        level = self._level(origin, inputs.get("weights"))
        self._require_shape("dupper", dupper, level.upper, origin)
        if self.pool:
            self._require_type("dupper", dupper, inputs["lower"].dtype)
            self._require_shape("lower", inputs["lower"], level.lower, origin)
        planner = partial(aggregate_plans.plan_backward, level, self.norm)
        return Task(inputs, (Result(level.lower, dupper.dtype),), partial(_gradient, level, self.norm), planner)
