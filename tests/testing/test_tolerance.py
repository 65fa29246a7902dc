"""Right sums pass in any order and with less exact arithmetic, and one dropped term does not."""

from types import SimpleNamespace

import numpy as np
import pytest

from pycudaops import Splat
from pycudaops.extend import Case, random_array
from pycudaops.testing.checks.compare import Mismatch, compare, generator_for
from pycudaops.testing.checks.terms import Terms
from pycudaops.testing.declarations.splat import splat_case
from pycudaops.testing.timing import repeats


def check(found, reference, inputs, tolerance=None):
    case = Case(SimpleNamespace(call=reference), "call", "", inputs=None, tolerance=tolerance)
    terms = Terms(case, inputs)
    return compare(found, reference(*inputs), tolerance=tolerance, slack=lambda: terms.slack(0, found.dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("rows", "sign"), [(16384, np.positive), (65536, np.abs)])
@pytest.mark.slow
def test_a_long_sum(rows, sign, dtype):
    x, y = (sign(random_array(np.random.default_rng(seed), (rows, 64), dtype)) for seed in (0, 1))
    terms = x.astype(np.float32) * y.astype(np.float32)

    def reference(x, y):
        return np.einsum("rc,rc->c", x.astype(float), y.astype(float)).astype(np.float32)

    assert check(terms.cumsum(axis=0)[-1], reference, [x, y]) <= 1
    with pytest.raises(Mismatch):
        check(terms[1:].cumsum(axis=0)[-1], reference, [x, y])


@pytest.mark.slow
def test_a_benchmark_allows_a_long_sum_what_the_self_test_does(device, monkeypatch):
    """`dflow` adds up every channel, so where it is near zero its rounding is more than the plain tolerance."""
    case = splat_case(Splat(layout="NHWC"), "bprop", (1, 2048, 24, 32), kind="layered")
    once = SimpleNamespace(upload=lambda host, _: device.upload(host), download=device.download)
    monkeypatch.setattr(repeats, "Gpu", SimpleNamespace(default=lambda: once))
    _, (_, dflow, _) = repeats.check_repeats(case, repeats=1)
    with pytest.raises(Mismatch):
        compare(device.download(dflow), case.results(case.inputs(generator_for(case)))[1])


def test_a_tf32_product():
    a, b = (random_array(np.random.default_rng(0), shape, "float32") for shape in ((64, 1024), (1024, 64)))
    short_a, short_b = ((each.view(np.uint32) & 0xFFFFE000).view(np.float32) for each in (a, b))
    assert check(short_a @ short_b, np.matmul, [a, b], tolerance=3e-3) <= 1
    for found, tolerance in ((short_a @ short_b, None), (short_a[:, 1:] @ short_b[1:], 3e-3)):
        with pytest.raises(Mismatch):
            check(found, np.matmul, [a, b], tolerance)


def test_a_result_of_one_term_gets_next_to_nothing():
    x = random_array(np.random.default_rng(0), (100_000,), "float32")
    with pytest.raises(Mismatch):
        check(2 * x * np.float32(1 + 2e-5), lambda x: 2 * x, [x])
