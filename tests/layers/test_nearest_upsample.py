import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pycudaops import NearestUpsample
from pycudaops.testing.cases.images import both_passes, in_layout
from pycudaops.testing.checks.attempts import run_case

scales = st.tuples(st.integers(1, 6), st.integers(1, 8))
layers = st.builds(NearestUpsample, scales, layout=st.sampled_from(["NCHW", "NHWC", "CHWN"]))
shapes = st.tuples(st.integers(1, 8), st.integers(1, 8), st.integers(1, 9), st.integers(1, 24))


@given(scales, shapes)
def test_definition_follows_the_formula(scale, shape):
    x = np.random.default_rng(0).standard_normal(shape)
    y = NearestUpsample(scale).fprop(x)
    i, j = np.indices((shape[2] * scale[0], shape[3] * scale[1]))
    np.testing.assert_array_equal(y, x[:, :, i // scale[0], j // scale[1]])


@given(layers, shapes)
def test_bprop_is_the_adjoint(layer, shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(in_layout(layer.layout, shape))
    y = layer.fprop(x)
    dy = rng.standard_normal(y.shape)
    assert np.vdot(x, layer.bprop(dy)) == pytest.approx(np.vdot(y, dy), rel=1e-10, abs=1e-10)


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(layer=layers, shape=shapes, dtype=st.sampled_from(["float16", "float32", "float64"]))
def test_kernels_on_random_shapes(gpu_name, layer, shape, dtype):
    for case in both_passes(layer, shape, dtype):
        assert run_case(case, emulate=gpu_name is None) <= 1


def test_sums_round_once(side):
    dy = side.upload(np.array([[[[2048, 1], [1, 1]]]], np.float16))
    assert side.download(NearestUpsample().bprop(dy)).item() == 2052


def test_bprop_ignores_an_earlier_fprop():
    layer = NearestUpsample()
    layer.fprop(np.ones((1, 1, 3, 3)))
    assert layer.bprop(np.ones((2, 1, 4, 8))).shape == (2, 1, 2, 4)
