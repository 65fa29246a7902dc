"""The stable order of the last axis, in NumPy. This is what the kernels are tested against."""

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import accumulator_type, is_float


def first_in_order(x: Array, k: int, descending: bool) -> Array:
    """Return the indices of the first `k` of each row."""
    # NumPy puts NaN last only in its own types.
    keys = x.astype(accumulator_type(x.dtype), copy=False) if is_float(x.dtype) else x
    width = keys.shape[-1]
    if 8 * k > width:
        return _stable_order(keys, descending)[..., :k]

    # Only what is not beyond a row's k-th key is sorted, which keeps its ties and every NaN.
    rows, kth = keys.reshape(-1, width), width - k if descending else k - 1
    limits = np.partition(rows, kth)[:, kth, None]
    candidates = np.flatnonzero(~(rows < limits if descending else rows > limits))
    starts = np.searchsorted(candidates, np.arange(len(rows)) * width)
    candidates = candidates[_stable_order(rows.take(candidates), descending)]
    candidates = candidates[np.argsort(candidates // width, kind="stable")]
    first: Array = candidates[starts[:, None] + np.arange(k)] % width
    return first.reshape(*keys.shape[:-1], k)


def _stable_order(keys: Array, descending: bool) -> Array:
    if not descending:
        return np.argsort(keys, kind="stable")
    # Reversing before and after keeps the lower index first among equals.
    order: Array = keys.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]
    return order
