from math import ceil, prod

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pycudaops import ChannelMaxPool
from pycudaops.extend import round_up
from pycudaops.testing.checks.attempts import run_case
from pycudaops.testing.checks.compare import generator_for
from pycudaops.testing.declarations.channel_max_pool import pool_case, unpool_case
from tests.planning import plan_of


@st.composite
def problems(draw, channels, sides):
    size, stride = draw(st.integers(1, 4)), draw(st.integers(1, 5))
    shape = draw(st.tuples(st.integers(1, 3), st.integers(1, channels), *[st.integers(size, sides)] * 2))
    return ChannelMaxPool(size, stride), shape


@given(problems(channels=4, sides=9))
def test_each_cell_is_the_first_maximum_of_its_window(problem):
    layer, shape = problem
    case = pool_case(layer, shape, data="awkward")
    (x,) = case.inputs(generator_for(case))
    maxima, indices = layer.fprop(x)
    flat = np.arange(x[0].size).reshape(shape[1:])
    for b, row, column in np.ndindex(maxima.shape):
        window = (..., *(slice(n * layer.stride, n * layer.stride + layer.kernel_size) for n in (row, column)))
        assert indices[b, row, column] == flat[window].flat[x[b][window].argmax()]
        assert maxima[b, row, column].tobytes() == x[b].flat[indices[b, row, column]].tobytes()


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(problems(channels=200, sides=14))
def test_kernels_on_any_shape(gpu_name, problem):
    for case in (pool_case(*problem, "float16", "awkward", offset=1), unpool_case(*problem, "float16", offset=1)):
        assert run_case(case, emulate=gpu_name is None) <= 1, case


def test_gradient_sums_where_windows_overlap(side):
    x, layer = np.zeros((1, 2, 3, 3), np.float32), ChannelMaxPool(2, 1)
    x[0, 1, 1, 1] = 1
    _, indices = layer.fprop(side.upload(x))
    assert side.download(indices).tolist() == [[[13, 13], [13, 13]]]
    dx = layer.bprop(side.upload(np.array([[[1, 2], [3, 4]]], np.float32)))
    np.testing.assert_array_equal(side.download(dx), 10 * x)


def test_index_outside_its_window_leaves_out_untouched_or_is_skipped(side):
    dy, indices = side.upload(np.array([[[1, 2]]], np.float32)), side.upload(np.array([[[0, 1]]]))
    out = side.upload(np.full((1, 1, 2, 4), 7, np.float32))
    with pytest.raises(ValueError, match="indices holds 1"):
        ChannelMaxPool(2).bprop(dy, indices=indices, out=out)
    assert (side.download(out) == 7).all()
    ChannelMaxPool(2).bprop(dy, indices=indices, out=out, check=False)
    assert side.download(out).ravel().tolist() == [1, 0, 0, 0, 0, 0, 0, 0]


@settings(max_examples=500)
@given(problems(channels=100_000, sides=9000), st.sampled_from([2, 4, 8]))
def test_scratch_is_under_a_twentieth_of_the_input(problem, itemsize):
    layer, shape = problem
    assert plan_of(layer.op, (shape, f"f{itemsize}")).scratch_bytes <= round_up(
        ceil(0.05 * itemsize * prod(shape)), 256
    )
