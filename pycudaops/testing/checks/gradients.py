"""Checks the NumPy definition of an op's gradient against differences of the forward one.

Comparing a kernel with its definition cannot find a mistake that was made in both. So each input is moved a little
along a random direction, and a random mix of the results must then change at the rate that the gradient gives.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array, is_float
from pycudaops.extend import Case, Layer, Op
from pycudaops.extend.derivatives import derivatives_of, gradient_of, tangent_of
from pycudaops.testing.checks.compare import Mismatch

_TOLERANCE = 1e-5  # of the size of the terms
_STEP = 1e-6
_LONG_STEP = 1e-3  # for a definition that rounds to float32
_SHORT_STEP = 1e-9  # for kinks that are close together
_BACK = 0.618  # The step back is this share of the one ahead. Equal steps could round alike, and hide that they did.
_JITTER = 1e-3
_KINK = 0.02  # A result is left out if its rates on the two sides differ by this share of the typical rate.
_HUGE = 1e18


class _Rates(NamedTuple):
    """For each result that has a gradient, by name."""

    rates: dict[str, Array]  # 0 at a kink
    weights: dict[str, Array]  # of the random mix, and 0 at a kink
    doubt: float  # how far the mix's rate may be off, from rounding, curvature and small kinks
    flaw: float  # that as a share of the rate, plus the share of kinks


def _dot(a: Mapping[str, Array], b: Mapping[str, Array]) -> tuple[float, float]:
    """Return the sum of the products where `a` is not 0, and the root of the sum of their squares."""
    terms = np.concatenate([np.where(a[name] == 0, 0, a[name] * np.asarray(b[name], float)).ravel() for name in a])
    return float(terms.sum()), float(np.linalg.norm(terms))


def _scales(x: Array) -> Array:
    """Return each element's magnitude, or the typical one if that is more."""
    return np.asarray(np.maximum(np.abs(x), np.median(np.abs(x)) or 1))


def _without_ties(x: Array, rng: np.random.Generator) -> Array:
    """Move each element a little towards the typical magnitude, which keeps it within a range such as 0 to 1."""
    scales = _scales(x)
    outwards = np.where(np.abs(x) < scales, 1, -1) * np.where(x < 0, -1, 1)
    return np.asarray(x + _JITTER * rng.random(x.shape) * scales * outwards)


class _Point:
    """An op at given `values` of its inputs and scalars, by name."""

    def __init__(self, op: Op, values: Mapping[str, Any], rng: np.random.Generator) -> None:
        self._op, self._derivatives, self._values, self._rng = op, derivatives_of(type(op)), values, rng
        self._shape = values[self._derivatives.forward.inputs[0]].shape
        self._results = self._forward()
        self._covered = [name for name in self._derivatives.incoming.values() if self._results[name] is not None]

    @staticmethod
    def _reference(op: Any, interface: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        inputs = [None if values[name] is None else values[name].copy() for name in interface.inputs]
        results = op.reference(*inputs, **{name: values[name] for name in interface.scalars})
        listed = results if len(interface.results) > 1 else [results]
        return {name: None if y is None else np.asarray(y) for name, y in zip(interface.results, listed, strict=True)}

    def _forward(self, **changed: Array) -> dict[str, Any]:
        return self._reference(self._op, self._derivatives.forward, {**self._values, **changed})

    def _gradient(self, name: str, weights: Mapping[str, Array]) -> Array:
        derivatives, ignored = self._derivatives, dict.fromkeys(getattr(self._op, "gradient_ignores", ()))
        arriving = {
            dy: weights[y].astype(self._results[y].dtype) if y in weights else None
            for dy, y in derivatives.incoming.items()
        }
        values = {**self._results, **self._values, **ignored, **arriving}
        found = self._reference(gradient_of(self._op, self._shape), derivatives.gradient, values)
        return np.asarray(next(found[dx] for dx, x in derivatives.outgoing.items() if x == name), float)

    def _rates(self, name: str, direction: Array, weights: Mapping[str, Array], step: float) -> _Rates:
        x, kinks, count = self._values[name], 0, 0
        ahead, behind = (
            self._forward(**{name: np.asarray(x + move * direction, x.dtype)}) for move in (step, -_BACK * step)
        )
        rates, kept, doubts = {}, {}, {}
        for y in self._covered:
            here = np.asarray(self._results[y], float)
            after, before = (ahead[y] - here) / step, (here - behind[y]) / (_BACK * step)
            rate, doubt = (_BACK * after + before) / (1 + _BACK), np.abs(after - before)
            moving = np.abs(rate[np.isfinite(rate) & (rate != 0)])
            is_smooth = doubt <= _KINK * (np.median(moving) if moving.size else 0)
            leaning = weights[y] + np.sign(rate)  # A random mix alone could cancel a wrong factor.
            rates[y], kept[y], doubts[y] = (np.where(is_smooth, each, 0) for each in (rate, leaning, doubt))
            kinks, count = kinks + int((~is_smooth).sum()), count + moving.size
        doubt, size = _dot(kept, doubts)[1], _dot(kept, rates)[1]
        return _Rates(rates, kept, doubt, flaw=(doubt / size + kinks / count) if size else 1.0)

    def check(self, name: str) -> None:
        x = self._values[name]
        weights = {y: self._rng.standard_normal(self._results[y].shape) for y in self._covered}
        direction = self._rng.standard_normal(x.shape) * _scales(x)
        # Where the slope is infinite, as that of a root is at 0, differences say nothing.
        is_steep = ~np.isfinite(self._gradient(name, weights))
        direction = np.where(is_steep, 0, direction) if is_steep.mean() < 0.5 else direction

        found = self._rates(name, direction, weights, _STEP)
        if found.flaw > _TOLERANCE:
            found = min(found, self._rates(name, direction, weights, _LONG_STEP), key=lambda each: each.flaw)
        try:
            self._require_agreement(name, direction, found)
        except Mismatch:
            # A short step may miss rounding altogether and look exact, so it can only clear a gradient.
            if (closer := self._rates(name, direction, weights, _SHORT_STEP)).flaw >= found.flaw:
                raise
            self._require_agreement(name, direction, closer)

    def _require_agreement(self, name: str, direction: Array, found: _Rates) -> None:
        op, (measured, size) = self._op, _dot(found.weights, found.rates)
        assert op.gradient
        wrong = f"the gradient of {name} in {op.gradient.__name__}.reference is wrong"
        claims = {wrong: _dot({name: direction}, {name: self._gradient(name, found.weights)})}
        if self._derivatives.has_linear_map:
            wrong = f"{op.tangent.__name__}.reference is wrong" if op.tangent else f"{type(op).__name__} is not linear"
            claims[wrong] = _dot(found.weights, self._linear_map(name, direction.astype(self._values[name].dtype)))
        for wrong, (claimed, claimed_size) in claims.items():
            if not abs(claimed - measured) <= _TOLERANCE * (size + claimed_size) + 3 * found.doubt:
                raise Mismatch(
                    f"{wrong}: along a random change of {name}, it gives the rate {claimed:.7g}, but differences of "
                    f"{type(op).__name__}.reference give {measured:.7g}"
                )

    def _linear_map(self, name: str, direction: Array) -> Mapping[str, Array]:
        if not (tangent := self._derivatives.tangent):
            return self._forward(**{name: direction})
        values = {**self._results, **self._values, tangent.inputs[0]: direction}
        (change,) = self._reference(tangent_of(self._op, self._shape), tangent, values).values()
        return dict.fromkeys(self._covered, change)


def _arguments(case: Case, op: Op, arrays: Sequence[Any]) -> dict[str, Any]:
    """Return the inputs and the scalars of the op, by name."""
    interface, positional = derivatives_of(type(op)).forward, len(arrays) - len(case.named)
    given = dict(zip(interface.inputs, arrays[:positional], strict=False))
    given |= {**case.keywords, **dict(zip(case.named, arrays[positional:], strict=True))}
    defaults = {**dict.fromkeys(interface.inputs), **interface.scalars}
    return {name: given.get(name, default) for name, default in defaults.items()}


def check_gradient(case: Case, arrays: Sequence[Any]) -> None:
    """Check the op of a case of the forward pass, near its inputs. Any other case has nothing to check."""
    op = case.layer.op if isinstance(case.layer, Layer) and case.method == "fprop" else case.layer
    if not isinstance(op, Op) or op.gradient is None:
        return
    values, rng = _arguments(case, op, arrays), np.random.default_rng(0)
    floats = [name for name, x in values.items() if isinstance(x, np.ndarray) and is_float(x.dtype)]
    if any(isinstance(x, np.ndarray) and not x.size for x in values.values()):
        return
    moved = [name for name in floats if name in derivatives_of(type(op)).outgoing.values()]
    with np.errstate(all="ignore"):
        for name in floats:
            values[name] = x = values[name].astype(np.float64)
            if name in moved:
                values[name] = _without_ties(np.where(np.abs(x) < _HUGE, x, rng.standard_normal(x.shape)), rng)
        try:
            point = _Point(op, values, rng)
        except TypeError:  # A stage of a pipeline may refuse float64.
            point = _Point(op, values | {name: values[name].astype(np.float32) for name in floats}, rng)
        for name in moved:
            point.check(name)
