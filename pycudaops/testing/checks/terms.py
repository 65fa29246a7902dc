"""How much rounding a right kernel can show in a result that is a sum, whatever the order in which it adds.

That depends on the terms, which only the reference knows. But if each input element is changed by a small random
share, a result changes by a random mix of its terms. With normal shares the mix is as large as the root of the sum of
their squares, and with Cauchy's as the sum of their magnitudes.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from pycudaops.core.elements import Array, DType, accumulator_type, is_float
from pycudaops.extend import Case

_PROBES = 7
_STEPS = 8  # The usual share is this many of its type's last place, so that the reference's rounding does not hide it.
_NORMAL_SHARE = 1e-3  # Normal shares have no long tail, so they can be larger, as a sum of one sign needs.
_LARGEST_SHARE = 0.1
_MEDIAN_OF_NORMAL = 0.6745  # of its magnitude. That of Cauchy's is 1.

# Adding n terms of either sign errs by about eps / 4 of their magnitudes' sum. If they have one sign, the sum so far
# is larger, and the error is about eps * sqrt(n) / 8 of the result. Both allow for the reference's own, and for luck.
_EPS_OF_MAGNITUDES, _EPS_OF_RESULT = 3, 0.4


def _floats(arrays: Sequence[Any]) -> list[int]:
    return [i for i, array in enumerate(arrays) if array is not None and is_float(array.dtype)]


class Terms:
    """Those of a case on `inputs`. Nothing is computed until it is needed, which for most cases is never."""

    def __init__(self, case: Case, inputs: Sequence[Any]) -> None:
        self._case, self._given, self._rng = case, inputs, np.random.default_rng(0)

    @cached_property
    def _start(self) -> tuple[list[Any], tuple[Any, ...]]:
        """The inputs and their results, in float32 in place of 16 bits if the layer takes that."""
        wide = list(self._given)
        for i in _floats(wide):
            wide[i] = wide[i].astype(accumulator_type(wide[i].dtype))
        try:
            return wide, self._case.results(wide)
        except TypeError:
            return list(self._given), self._case.results(self._given)

    def _mixes(self, draw: Callable[[Any], Array], least_share: float = 0) -> dict[int, Array]:
        """Return the median size of each floating result's change, for each unit of the shares."""
        inputs, results = self._start
        types = [array.dtype for arrays in (inputs, results) for array in map(arrays.__getitem__, _floats(arrays))]
        unit = _STEPS * max(float(ml_dtypes.finfo(dtype).eps) for dtype in types)  # type: ignore[no-untyped-call]
        unit = max(unit, least_share)
        changes: dict[int, list[Array]] = {i: [] for i in _floats(results)}
        for _ in range(_PROBES):
            changed = list(inputs)
            for i in _floats(inputs):
                shares = np.clip(unit * draw(inputs[i].shape), -_LARGEST_SHARE, _LARGEST_SHARE)
                changed[i] = np.asarray(inputs[i].astype(np.float64) * (1 + shares)).astype(inputs[i].dtype)
            moved = self._case.results(changed)
            for i, found in changes.items():
                change = np.abs(moved[i].astype(np.float64) - results[i].astype(np.float64))
                found.append(np.nan_to_num(change / unit, posinf=0))
        # A few probes can come out far too small for one element, so none counts as less than the typical one.
        return {
            i: np.maximum(np.median(found, axis=0), np.median(found)) for i, found in changes.items() if found[0].size
        }

    @cached_property
    def _roots(self) -> dict[int, Array]:
        mixes = self._mixes(self._rng.standard_normal, _NORMAL_SHARE)
        return {i: mix / _MEDIAN_OF_NORMAL for i, mix in mixes.items()}

    @cached_property
    def _magnitudes(self) -> dict[int, Array]:
        return self._mixes(self._rng.standard_cauchy)

    def slack(self, result: int, dtype: DType) -> Array:
        """Return how far each element of a result may be off, beyond the tolerance for its own size."""
        if self._case.tolerance is not None:
            return self._case.tolerance * self._roots[result]
        magnitudes, value = self._magnitudes[result], np.abs(self._start[1][result].astype(np.float64))
        root_of_count = np.nan_to_num(np.median(magnitudes) / np.median(self._roots[result]), posinf=0)
        eps = float(np.finfo(accumulator_type(dtype)).eps)
        return np.asarray(eps * (_EPS_OF_MAGNITUDES * magnitudes + _EPS_OF_RESULT * root_of_count * value))
