from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pycudaops import magic32
from pycudaops.extend import Op, divisor

TOP = 2**32 - 1
sizes = st.integers(0, 32).flatmap(lambda bits: st.integers(0, 2**bits - 1))


def hardest_dividends(nmax, d):
    last_multiple = nmax - nmax % d
    return [n for n in (0, 1, d - 1, d, last_multiple - 1, last_multiple, nmax - 1, nmax) if 0 <= n <= nmax]


@settings(max_examples=2000)
@given(sizes, sizes.map(lambda d: d + 1), st.floats(0, 1))
@example(TOP, 7, 0.5)
@example(TOP, TOP, 0.5)
@example(5, 2**40, 0.5)
def test_magic32_divides(nmax, d, fraction):
    multiplier, shift = magic32(nmax, d)
    assert multiplier < 2**33
    for n in (*hardest_dividends(nmax, d), int(fraction * nmax)):
        assert (n * multiplier) >> shift == n // d


def test_magic32_is_exact_for_every_small_case():
    for nmax in range(70):
        for d in range(1, 80):
            multiplier, shift = magic32(nmax, d)
            assert [(n * multiplier) >> shift for n in range(nmax + 1)] == [n // d for n in range(nmax + 1)]


def test_magic32_takes_numpy_integers_without_overflow():
    assert magic32(np.uint32(TOP), np.uint8(7)) == (0x124924925, 35)


@pytest.mark.parametrize(("nmax", "d"), [(-1, 3), (2**32, 3), (10, 0), (10, -2)])
def test_magic32_refuses_values_out_of_range(nmax, d):
    with pytest.raises(ValueError, match="magic32"):
        magic32(nmax, d)


@dataclass(frozen=True)
class Divide(Op):
    d: int

    results = ("numbers",)
    infer = reference = lambda self, numbers: numbers

    def plan(self, p, numbers):
        code = p.source("divide.cu", NUMBER=numbers.dtype)
        p.launch(code, "divide_all", grid=1, block=numbers.size, numbers=numbers, d=divisor(self.d))


@pytest.mark.parametrize("d", [1, 2, 3, 7, 641, 65537, 2**31 - 1, 2**31, 2**31 + 1, TOP, 2**40 + 1, 2**63 - 1])
@pytest.mark.parametrize(("dtype", "top"), [(np.uint32, TOP), (np.int32, 2**31 - 1), (np.uint64, 2**63 - 1)])
def test_device_code_divides(device, dtype, top, d):
    if d == 7:
        assert divisor(d)["multiplier"] >= 2**32, "this case is here for its 33-bit multiplier"
    dividends = [*hardest_dividends(top, d), *np.random.default_rng(d).integers(top, size=200).tolist()]
    dividends += [-n - 1 for n in dividends] if dtype is np.int32 else []
    quotients = Divide(d)(device.upload(np.array(dividends, dtype)))
    assert device.download(quotients).tolist() == [-(-n // d) if n < 0 else n // d for n in dividends]
