"""The rules that all layers follow."""

import pickle

import numpy as np
import pytest

from pycudaops import GaussianPool, NearestUpsample

X = np.random.default_rng(0).standard_normal((2, 3, 8, 8)).astype(np.float32)


@pytest.fixture(params=[lambda: GaussianPool(2), lambda: NearestUpsample(2)], ids=["pool", "upsample"])
def layer(request):
    return request.param()


def test_out_is_blended_and_returned(layer, side):
    y = layer.fprop(X)
    out = side.upload(np.ones_like(y))
    assert layer.fprop(side.upload(X), out=out, alpha=np.float32(2), beta=-3) is out
    np.testing.assert_allclose(side.download(out), 2 * y - 3, atol=1e-5)
    out = side.upload(np.ones_like(X))
    assert layer.bprop(side.upload(y), out=out, alpha=2, beta=-3) is out
    np.testing.assert_allclose(side.download(out), 2 * layer.bprop(y) - 3, atol=1e-5)


def test_out_is_not_read_without_beta(layer, side):
    y = layer.fprop(X)
    out = layer.fprop(side.upload(X), out=side.upload(np.full_like(y, np.nan)), alpha=2)
    np.testing.assert_allclose(side.download(out), 2 * y, atol=1e-5)


def test_result_is_new_and_of_the_inputs_kind(layer, side):
    x = side.upload(X)
    assert type(layer.fprop(x)) is type(x)
    assert not np.shares_memory(NearestUpsample(1).fprop(X), X)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "must be 4-D", {"x": X[0]}),
        (TypeError, "out has type float32, but must be float64", {"x": X.astype(np.float64)}),
        (ValueError, "out has shape", {"x": X[:1]}),
        (TypeError, "alpha is '2'", {"alpha": "2"}),
        (TypeError, "beta is 1j", {"beta": 1j}),
    ],
)
def test_bad_arguments_leave_out_untouched(layer, side, error, message, arguments):
    before = np.full_like(layer.fprop(X), 7)
    out, keywords = side.upload(before), {name: value for name, value in arguments.items() if name != "x"}
    with pytest.raises(error, match=f"{type(layer).__name__}: .*{message}"):
        layer.fprop(side.upload(arguments.get("x", X)), out=out, **keywords)
    np.testing.assert_array_equal(side.download(out), before)


def test_beta_needs_out(layer):
    with pytest.raises(ValueError, match=r"beta is 1\.0, but must be 0"):
        layer.fprop(X, beta=1)


def test_only_arrays_are_taken(layer):
    with pytest.raises(TypeError, match="x is a list"):
        layer.fprop(X.tolist())


def test_host_and_device_do_not_mix(layer, device):
    y = layer.fprop(X)
    with pytest.raises(TypeError, match="x is on the host and out is on a device"):
        layer.fprop(X, out=device.upload(y))
    with pytest.raises(TypeError, match="out is on the host and x is on a device"):
        layer.fprop(device.upload(X), out=y)


def test_out_must_not_overlap_on_the_device(device):
    buffer, layer = device.upload(np.arange(32, dtype=np.float32)), NearestUpsample(1)
    first, straddling, second = (device.window(buffer, start, (1, 1, 4, 4)) for start in (0, 15, 16))
    with pytest.raises(ValueError, match="out overlaps x"):
        layer.fprop(first, out=straddling)
    layer.fprop(first, out=second)
    np.testing.assert_array_equal(device.download(buffer), np.arange(32) % 16)


def test_numpy_arrays_may_have_any_strides(layer):
    x = np.asfortranarray(X)[:, ::-1]
    expected = layer.fprop(x.copy())
    out = np.zeros((*expected.shape, 2), np.float32)[..., 1]
    np.testing.assert_array_equal(layer.fprop(x, out=out), expected)


def test_numpy_out_must_be_writable_and_separate():
    x, layer = X.copy(), NearestUpsample(1)
    with pytest.raises(ValueError, match="out overlaps x"):
        layer.fprop(x, out=x[::-1])
    with pytest.raises(ValueError, match="out is read-only"):
        layer.fprop(x, out=np.broadcast_to(np.float32(0), x.shape))
    layer.fprop(x[..., ::2], out=x[..., 1::2])
    np.testing.assert_array_equal(x[..., 1::2], X[..., ::2])


def test_input_shape_comes_from_the_keyword_then_out_then_fprop():
    pool = GaussianPool(3, 3)
    dy = pool.fprop(X)
    assert pool.bprop(dy).shape == X.shape
    assert pool.bprop(dy, out=np.empty((2, 3, 7, 7), np.float32)).shape == (2, 3, 7, 7)
    assert pool.bprop(dy, input_shape=np.array([2, 3, 6, 7], np.uint8)).shape == (2, 3, 6, 7)
    with pytest.raises(ValueError, match="out has shape"):
        pool.bprop(dy, out=np.empty_like(X), input_shape=(2, 3, 6, 6))


def test_inference_keeps_nothing():
    pool = GaussianPool(2)
    with pytest.raises(ValueError, match="needs the input's shape"):
        pool.bprop(pool.fprop(X, inference=True))


def test_numpy_integers_do_not_overflow():
    y = NearestUpsample(np.uint8(200)).fprop(np.ones((1, 1, 2, 2), np.float32))
    assert y.shape == (1, 1, 400, 400)
    assert GaussianPool(np.int8(100), np.int8(100), np.int8(99)).fprop(y).shape == (1, 1, 5, 5)


def test_hyperparameters_are_fixed(layer):
    with pytest.raises(AttributeError, match="layout cannot be changed"):
        layer.layout = "NHWC"


def test_pickles_hold_no_state(layer):
    fresh = pickle.dumps(layer)
    layer.fprop(X)
    assert pickle.dumps(layer) == fresh


@pytest.mark.filterwarnings("error")
def test_a_broadcast_input_gives_no_warning():
    x, _ = np.broadcast_arrays(np.ones((1, 1, 1, 4)), np.ones((1, 1, 4, 1)))
    np.testing.assert_allclose(GaussianPool(2).fprop(x), 1)
