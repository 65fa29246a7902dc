"""Division by a constant as a multiplication and a shift (Hacker's Delight, chapter 10)."""

import operator
from functools import lru_cache
from typing import SupportsIndex

import numpy as np

_DIVISOR = np.dtype(
    [("value", "u8"), ("multiplier", "u8"), ("wide_multiplier", "u8"), ("shift", "u4"), ("wide_shift", "u4")]
)


def magic32(nmax: SupportsIndex, d: SupportsIndex) -> tuple[int, int]:
    """Return `(multiplier, shift)` with `(n * multiplier) >> shift == n // d` for all `0 <= n <= nmax`.

    `nmax` is below 2^32 and `d` is positive. The multiplier can need 33 bits.
    """
    nmax, d = operator.index(nmax), operator.index(d)
    if not 0 <= nmax < 2**32:
        raise ValueError(f"magic32: nmax is {nmax}, but must be from 0 to 2^32 - 1")
    if d < 1:
        raise ValueError(f"magic32: d is {d}, but must be at least 1")
    if d > nmax:
        return 0, 0
    # Rounding the multiplier up errs most at the last n whose remainder is d - 1.
    worst = nmax - (nmax + 1) % d
    shift = 0 if d & d - 1 == 0 else worst.bit_length()  # No smaller shift is enough, but for a power of two.
    while worst * (-(1 << shift) % d) >= 1 << shift:
        shift += 1
    return -(-(1 << shift) // d), shift


@lru_cache(maxsize=4096, typed=True)
def divisor(d: SupportsIndex) -> np.void:
    """Return the argument for a kernel's `Divisor` (cuda/include/divide.cuh), for any `d` from 1 to 2^63."""
    d = operator.index(d)
    if not 1 <= d <= 2**63:
        raise ValueError(f"divisor: d is {d}, but must be from 1 to 2^63")
    multiplier, shift = magic32(2**32 - 1, d)
    spare = max(32 - shift, 0)  # The device drops the product's low word, so it shifts by 32 or more.
    wide_shift = (d - 1).bit_length()
    wide_multiplier = -(-(1 << 63 + wide_shift) // d)
    records = np.array([(d, multiplier << spare, wide_multiplier, shift + spare - 32, wide_shift)], _DIVISOR)
    records.flags.writeable = False  # Every caller gets the same record.
    record: np.void = records[0]
    return record
