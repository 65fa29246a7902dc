"""What the declared cases cannot show. tests/interop/test_correlating.py checks the definitions against oracles."""

import numpy as np
import pytest

from pycudaops import Correlation, CorrelationLookup, Splat
from pycudaops.testing.cases.motion import pixel_grid
from pycudaops.testing.checks.compare import compare
from tests.planning import both_plans


@pytest.mark.parametrize(
    ("layer", "channels"),
    [(Correlation(), (64, 64)), (CorrelationLookup(), (256, 256, 2)), (Splat(), (4, 2, 1))],
    ids=["Correlation", "CorrelationLookup", "Splat"],
)
def test_a_new_image_size_compiles_nothing(layer, channels):
    def sources(count, *sides):
        plans = both_plans(layer, [(count, each, *sides) for each in channels], "float32")
        return {launch.source for plan in plans for launch in plan.launches}

    first = sources(1, 55, 128)
    for size in ((1, 1, 1), (3, 13, 17), (1, 135, 240), (2, 271, 479)):
        assert sources(*size) <= first


def test_the_lookups_memory_is_linear_in_the_pixels():
    for sides, most_bytes in (((135, 240), 0.3e9), ((270, 480), 1.2e9)):
        plans = both_plans(CorrelationLookup(), [(1, channels, *sides) for channels in (256, 256, 2)], "float32")
        assert max(plan.scratch_bytes for plan in plans) < most_bytes


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "layer",
    [Correlation(), Correlation((2, 1), dilation=(3, 2), stride=(2, 3)), CorrelationLookup(1, 2)],
    ids=["PWC-Net", "strided", "lookup"],
)
def test_a_feature_that_is_not_finite_reaches_only_its_own_windows(device, layer, bad, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.random((2, 1, 19, 14, 22)) + 0.1).astype(dtype)
    a[0, 3, 2, 3], a[0, 17, 7, 16], b[0, 18, 10, 5] = bad, bad, -bad  # The stride skips the second.
    coords = (pixel_grid(14, 22) + rng.uniform(-1, 1, (1, 2, 14, 22))).astype(dtype)
    inputs = (a, b, coords) if isinstance(layer, CorrelationLookup) else (a, b)
    dy = (rng.random((y := layer.fprop(*inputs)).shape) + 0.1).astype(dtype)
    expected = y, *layer.bprop(dy, wanted=("a", "b"))[:2]
    found = layer.fprop(*map(device.upload, inputs)), *layer.bprop(device.upload(dy), wanted=("a", "b"))[:2]
    for ours, wanted in zip(map(device.download, found), expected, strict=True):
        assert 0 < np.mean(~np.isfinite(wanted)) < 0.2
        assert compare(ours, wanted) <= 1


def test_a_splats_gradient_does_not_take_a_blended_result_for_its_own(side):
    rng = np.random.default_rng(0)
    x, dy, flow, weights = (rng.random((1, channels, 5, 6), np.float32) + 0.1 for channels in (3, 3, 2, 1))
    plain, blended = Splat(), Splat()
    plain.fprop(x, flow, weights)
    blended.fprop(*map(side.upload, (x, flow, weights)), alpha=3.0)
    for found, expected in zip(blended.bprop(side.upload(dy)), plain.bprop(dy), strict=True):
        assert compare(side.download(found), expected, tolerance=1e-4) <= 1
