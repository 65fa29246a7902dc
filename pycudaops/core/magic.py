"""Division by a constant as a multiplication and a shift (Hacker's Delight, chapter 10)."""

import operator
import struct
from typing import SupportsIndex

INDEX_LIMIT = 2**31
"""Kernels count in 32 bits below this, which leaves room for a sign or for a last, partial block."""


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
    shift = 0
    while worst * (-(1 << shift) % d) >= 1 << shift:
        shift += 1
    return -(-(1 << shift) // d), shift


def divisor(d: int) -> bytes:
    """Return `d` as the `Divisor` of cuda/include/divide.cuh, which is exact for every dividend below 2^63."""
    multiplier, shift = magic32(2**32 - 1, d)
    spare = max(32 - shift, 0)  # The device drops the product's low word, so it shifts by 32 or more.
    wide_shift = (d - 1).bit_length()
    wide_multiplier = -(-(1 << 63 + wide_shift) // d)
    return struct.pack("=QQQII", d, multiplier << spare, wide_multiplier, shift + spare - 32, wide_shift)
