"""Sizes past 32 bits: for real on a GPU, and everywhere by making small arrays take the same kernels."""

import numpy as np
import pytest

from pycudaops import GaussianPool, NearestUpsample
from pycudaops.layers import image, nearest_upsample
from pycudaops.layers.pooling import fast, general
from pycudaops.runtime.context import Context
from pycudaops.testing.cases import both_passes, random_array
from pycudaops.testing.compare import compare
from pycudaops.testing.selftest import run_case


@pytest.mark.parametrize(
    "layer",
    [GaussianPool(3, 2, 1), GaussianPool(3, 2, 1, layout="NHWC"), GaussianPool(17, 2, 8), NearestUpsample()],
    ids=repr,
)
def test_wide_indices(monkeypatch, request, gpu_name, layer):
    for module in (fast, general, nearest_upsample):
        monkeypatch.setattr(module, "needs_wide_index", lambda *counts: True)
    monkeypatch.setattr(fast, "supports", lambda problem: len(problem.down.taps) <= fast.MAX_TAPS)
    image._plan.cache_clear()
    request.addfinalizer(image._plan.cache_clear)
    for case in both_passes(layer, (2, 16, 9, 11)):
        assert run_case(case, emulate=gpu_name is None) <= 1


def test_more_than_two_to_the_32_elements(gpu):
    if Context.default().cuda.mem_get_info()[0] < 50e9:
        pytest.skip("needs 50 GB of device memory")
    for layer, shape in [
        (GaussianPool(3, 2, 1), (7, 33, 250, 251)),
        (GaussianPool(3, 2, 1, layout="NHWC"), (7, 150, 151, 96)),
        (GaussianPool(17, 4, 8), (7, 33, 250, 251)),
        (NearestUpsample(), (7, 33, 125, 126)),
    ]:
        x = random_array(np.random.default_rng(0), shape, "float16")
        y = layer.fprop(x)
        repeats = 2**32 // max(x.size, y.size) + 2
        for call, given, expected in ((layer.fprop, x, y), (layer.bprop, y, layer.bprop(y))):
            result = call(gpu.upload(given, repeats))
            for period in (0, repeats // 2, repeats - 2, repeats - 1):
                assert compare(gpu.download(gpu.window(result, period * expected.size, expected.shape)), expected) <= 1
            del result
