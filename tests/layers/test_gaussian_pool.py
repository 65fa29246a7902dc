import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pycudaops import GaussianPool
from pycudaops.layers.gaussian_pool import gaussian_taps
from pycudaops.testing.cases.images import both_passes, in_layout
from pycudaops.testing.checks.attempts import run_case
from pycudaops.testing.declarations.gaussian_pool import BENCHMARKS
from tests.planning import both_plans


@st.composite
def pools(draw, layouts=("NCHW", "NHWC", "CHWN")):
    """A layer, and an NCHW shape that it fits."""
    window = [draw(st.integers(1, 9) | st.just(18)) for _ in range(2)]
    padding = [(draw(st.integers(0, size - 1)), draw(st.integers(0, size - 1))) for size in window]
    sides = [max(size - sum(ends), 1) + draw(st.integers(0, 30)) for size, ends in zip(window, padding, strict=True)]
    layer = GaussianPool(
        window,
        draw(st.tuples(st.integers(1, 5), st.integers(1, 5))),
        padding,
        sigma=draw(st.tuples(st.floats(0.8, 4), st.floats(0.8, 4))),
        mean=draw(st.tuples(st.floats(-1, 1), st.floats(-1, 1))),
        normalize=draw(st.sampled_from(["l1", "l2", None])),
        padding_mode=draw(st.sampled_from(["zeros", "reflect", "replicate"])),
        layout=draw(st.sampled_from(layouts)),
    )
    counts = st.sampled_from([1, 2, 3, 5, 8, 12, 16])
    return layer, (draw(counts), draw(counts), *sides)


@given(pools(layouts=["NCHW"]))
def test_definition_follows_the_formula(drawn):
    layer, shape = drawn
    x = np.random.default_rng(0).standard_normal(shape)
    r, s = np.indices(layer.window) - (np.array(layer.window) - 1)[:, None, None] / 2
    g = np.exp(-(((r - layer.mean[0]) / layer.sigma[0]) ** 2 + ((s - layer.mean[1]) / layer.sigma[1]) ** 2) / 2)
    w = {"l1": g / g.sum(), "l2": np.sqrt(g / g.sum()), None: g}[layer.normalize]
    mode = {"zeros": "constant", "reflect": "reflect", "replicate": "edge"}[layer.padding_mode]
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, ((0, 0), (0, 0), *layer.padding), mode), w.shape, (2, 3)
    )
    expected = np.einsum("ncpqrs,rs->ncpq", windows[:, :, :: layer.stride[0], :: layer.stride[1]], w)
    np.testing.assert_allclose(layer.fprop(x), expected, rtol=1e-12, atol=1e-12)


@given(pools())
def test_bprop_is_the_adjoint(drawn):
    layer, shape = drawn
    rng = np.random.default_rng(0)
    x = rng.standard_normal(in_layout(layer.layout, shape))
    y = layer.fprop(x)
    dy = rng.standard_normal(y.shape)
    assert np.vdot(x, layer.bprop(dy)) == pytest.approx(np.vdot(y, dy), rel=1e-10, abs=1e-10)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(drawn=pools())
def test_kernels_on_random_shapes(gpu_name, dtype, drawn):
    for case in both_passes(*drawn, dtype):
        assert run_case(case, emulate=gpu_name is None) <= 1


@pytest.mark.parametrize(
    ("sigma", "mean", "expected"),
    [
        (np.inf, 0.0, [0.25, 0.25, 0.25, 0.25]),
        (1e-3, 0.0, [0, 0.5, 0.5, 0]),
        (5e-324, 0.0, [0, 0.5, 0.5, 0]),
        (1e-200, 0.4, [0, 0, 1, 0]),
        (1.0, 1e4, [0, 0, 0, 1]),
        (1e-9, -1e308, [1, 0, 0, 0]),
    ],
)
def test_normalised_weights_stay_finite(sigma, mean, expected):
    assert gaussian_taps(4, sigma, mean, "l1") == pytest.approx(expected)
    assert gaussian_taps(4, sigma, mean, "l2") == pytest.approx(np.sqrt(expected))


def test_benchmark_rows_are_one_launch_with_no_scratch():
    for shape, window, stride in BENCHMARKS:
        for layout in ("NCHW", "NHWC", "CHWN"):
            for plan in both_plans(GaussianPool(window, stride, layout=layout), [in_layout(layout, shape)], "float16"):
                assert (len(plan.launches), plan.scratch_bytes) == (1, 0), plan


def test_nan_reaches_only_the_windows_that_hold_it(side):
    x = np.zeros((1, 1, 9, 9), np.float32)
    x[0, 0, 2, 3] = np.nan
    y = side.download(GaussianPool(3, 2).fprop(side.upload(x)))
    assert np.argwhere(np.isnan(y[0, 0])).tolist() == [[0, 1], [1, 1]]


def test_box_filter_spreads_ones_evenly(side):
    pool = GaussianPool(2, 1, 1, sigma=np.inf, layout="NHWC")
    dx = pool.bprop(side.upload(np.ones((1, 5, 5, 2), np.float32)), input_shape=(1, 4, 4, 2))
    np.testing.assert_array_equal(side.download(dx), np.ones((1, 4, 4, 2)))
