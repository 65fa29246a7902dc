import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from pycudaops.legacy import GaussianPoolCPU, GaussianPoolGPU


def make(legacy=GaussianPoolCPU, **changes):
    sizes = {"N": 32, "C": 1, "H": 6, "W": 6, "R": 3, "S": 3, "stride_h": 3, "stride_w": 3}
    return legacy(**sizes | {"var_y": 1, "var_x": 1, "mean_y": 0, "mean_x": 0} | changes)


@pytest.mark.parametrize("legacy", [GaussianPoolGPU, GaussianPoolCPU])
def test_ones_pool_to_the_known_value_in_neons_flat_buffers(legacy, side):
    out = side.upload(np.full((4, 32), np.nan, np.float32))
    assert make(legacy).fprop(side.upload(np.ones((36, 32), np.float32)), out) is out
    np.testing.assert_allclose(side.download(out), 2.956, atol=5e-4)


def test_attributes():
    pool = make(C=5, W=9, S=2, stride_w=2, var_x=0.5, mean_y=0.25)
    assert (pool.N, pool.C, pool.K, pool.H, pool.W, pool.R, pool.S, pool.P, pool.Q) == (32, 5, 5, 6, 9, 3, 2, 2, 4)
    assert (pool.str_h, pool.str_w, pool.var_y, pool.var_x, pool.mean_y, pool.mean_x) == (3, 2, 1, 0.5, 0.25, 0)
    assert (pool.dimI, pool.dimO) == ((5, 6, 9, 32), (5, 2, 4, 32))
    assert repr(pickle.loads(pickle.dumps(pool))) == repr(pool)


def test_zero_inverse_variance_is_a_box_filter():
    np.testing.assert_allclose(make(var_y=0, var_x=0).fprop(np.ones((36, 32)), np.empty((4, 32))), 3)


def test_neons_cpu_tensors_are_written_in_place_whatever_their_strides():
    error, deltas = SimpleNamespace(_tensor=np.ones((4, 32))), SimpleNamespace(_tensor=np.ones((32, 36)).T)
    make(var_y=0, var_x=0).bprop(error, deltas, 3.0, 1.0)
    np.testing.assert_allclose(deltas._tensor, 2)


@pytest.mark.parametrize(
    ("changes", "message"), [({"var_x": -1}, "var_x is -1"), ({"R": 7}, r"\(7, 3\)"), ({"stride_h": 0}, "stride_h")]
)
def test_bad_hyperparameters(changes, message):
    with pytest.raises(ValueError, match=f"GaussianPoolCPU: .*{message}"):
        make(**changes)


def test_buffers_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"I has shape \(32, 36\), but must be \(1, 6, 6, 32\) or \(36, 32\)"):
        make().fprop(np.ones((32, 36)), np.empty((4, 32)))
