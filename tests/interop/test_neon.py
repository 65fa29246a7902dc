"""The adapter, against the stand-in in tests/stub/neon."""

import importlib
import pickle
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pycudaops import Argsort, GaussianPool, NearestUpsample


@pytest.fixture
def as_neon_layer(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "stub")
    return importlib.import_module("pycudaops.interop.neon").as_neon_layer


def test_two_layers_in_a_row(as_neon_layer):
    up, pool = as_neon_layer(NearestUpsample(2)), as_neon_layer(GaussianPool(3, (2, 1), 1, layout="NHWC"))
    assert pool.configure(up.configure((2, 3, 5))) is pool
    assert (up.out_shape, pool.out_shape) == ((2, 6, 10), (2, 3, 10))
    up.allocate()
    pool.allocate()

    x = np.random.default_rng(0).random((2, 3, 5, 4), np.float32)
    plain = GaussianPool(3, (2, 1), 1, layout="CHWN")
    y = plain.fprop(NearestUpsample(2, layout="CHWN").fprop(x))
    for beta, times in ((0.0, 1), (2.0, 3)):
        assert pool.fprop(up.fprop(SimpleNamespace(_tensor=x.reshape(-1, 4))), beta=beta) is pool.outputs
        np.testing.assert_allclose(pool.outputs._tensor, times * y.reshape(-1, 4), rtol=1e-6)
    pool.deltas._tensor[...] = 1
    assert pool.bprop(SimpleNamespace(_tensor=y.reshape(-1, 4)), 2.0, 0.5) is pool.deltas
    np.testing.assert_allclose(pool.deltas._tensor, 2 * plain.bprop(y).reshape(-1, 4) + 0.5, rtol=1e-6)
    assert up.bprop(pool.deltas) is None


def test_saved_description_rebuilds_the_layer(as_neon_layer):
    """Never regenerate the file: add a new one."""
    layer = as_neon_layer(GaussianPool(3, 2, sigma=1.5, normalize="l2"))
    stored = (Path(__file__).with_name("stored") / "neon-0.1.0.pickle").read_bytes()
    for description in map(pickle.loads, (stored, pickle.dumps(layer.get_description()))):
        assert str(pkgutil.resolve_name(description["type"])(**description["config"])) == str(layer)


def test_bad_arguments(as_neon_layer):
    with pytest.raises(TypeError, match=r"as_neon_layer: layer is Argsort\(.*must be a GaussianPool or"):
        as_neon_layer(Argsort())
    with pytest.raises(ValueError, match=r"shape 784, but must be \(C, H, W\). Give the data an lshape"):
        as_neon_layer(NearestUpsample()).configure(784)
    with pytest.raises(ValueError, match=r"window is \(5, 5\), but must fit"):
        as_neon_layer(GaussianPool(5)).configure((1, 4, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("module", "extra"), [("torch", "torch"), ("cuda_deepm", "torch"), ("neon", "neon")])
def test_missing_library_names_the_extra(python, module, extra):
    process = python("-c", f"import sys; sys.modules['{extra}'] = None; import pycudaops.interop.{module}")
    assert process.stderr.splitlines()[-1].startswith(f"ModuleNotFoundError: pycudaops.interop.{module} needs {extra}")
    assert f'pip install ".[{extra}]"' in process.stderr.splitlines()[-1]
