"""Compares a kernel's result with the NumPy reference's."""

import zlib
from collections.abc import Callable

import numpy as np

from pycudaops.core.elements import Array, accumulator_type, is_float
from pycudaops.extend import Case

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""Both relative and absolute."""


class Mismatch(Exception):
    """A kernel disagrees with the reference, or a gradient with the derivative."""


def compare(
    actual: Array,
    expected: Array,
    exact: bool = False,
    *,
    name: str = "",
    tolerance: float | None = None,
    slack: Callable[[], Array] | None = None,
) -> float:
    """Return the largest error, as a share of what is allowed. NaN matches only NaN.

    `tolerance` is by default the type's. `slack` gives each element's further allowance, and is called only if needed.
    """
    of_name = f" of {name}" if name else ""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}")
    bits = f"u{actual.itemsize}"
    differs = np.flatnonzero(actual.view(bits) != expected.view(bits))
    wide = accumulator_type(actual.dtype)
    got, wanted = actual.reshape(-1)[differs].astype(wide), expected.reshape(-1)[differs].astype(wide)
    errors = np.full(differs.size, np.inf)
    if is_float(actual.dtype) and not exact:
        with np.errstate(all="ignore"):
            distances = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, np.abs(got - wanted))
            allowed = (TOLERANCES[actual.dtype.name] if tolerance is None else tolerance) * (1 + np.abs(wanted))
            if slack and (distances > allowed).any():
                allowed = allowed + slack().reshape(-1)[differs]
            errors = np.where(distances == 0, 0, distances / allowed)
    if (wrong := differs[~(errors <= 1)]).size:
        index = tuple(map(int, np.unravel_index(wrong[0], actual.shape)))
        found = f"is {actual[index]}, expected {expected[index]} ({wrong.size} are wrong)"
        raise Mismatch(f"element {index}{of_name} {found}")
    return float(errors.max(initial=0))


def generator_for(case: Case) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(str(case).encode()))


def poison(like: Array) -> Array:
    """Return an array of all-ones bits: NaN in every floating type."""
    return np.full(like.nbytes, 0xFF, np.uint8).view(like.dtype).reshape(like.shape)
