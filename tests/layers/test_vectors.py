"""Inputs and outputs recorded from the original implementations."""

import numpy as np
import pytest

from pycudaops import (
    Aggregate,
    Argsort,
    Backtrack,
    ChannelMaxPool,
    GaussianPool,
    MergeMatches,
    NearestUpsample,
    RadialMask,
)
from pycudaops.legacy import GaussianPoolCPU, GaussianPoolGPU
from pycudaops.testing.checks.compare import compare
from tests.recorded import recorded


@recorded("gaussian_l2")
@pytest.mark.parametrize("legacy", [GaussianPoolGPU, GaussianPoolCPU])
def test_legacy_classes(case, legacy, side):
    params, (c, h, w, n) = case["params"], case["x"].shape
    pool = legacy(n, c, h, w, *params["window"], *params["stride"], *params["var"], *params["mean"])
    y, dx = side.upload(case["y_before"]), side.upload(case["dx_before"])
    pool.fprop(side.upload(case["x"]), y, params["alpha"], params["beta"])
    pool.bprop(side.upload(case["dy"]), dx, params["alpha"], params["beta"])
    assert compare(side.download(y), case["y"]) <= 1
    assert compare(side.download(dx), case["dx"]) <= 1


@recorded("gaussian_none")
def test_padded_unnormalised_pooling(case, side):
    params = case["params"]
    mean = [mean - 0.5 * (size % 2 == 0) for mean, size in zip(params["mean"], params["window"], strict=True)]
    sigma = np.array(params["var"]) ** -0.5
    pool = GaussianPool(
        params["window"], params["stride"], params["padding"], sigma=sigma, mean=mean, normalize=None, layout="CHWN"
    )
    assert compare(side.download(pool.fprop(side.upload(case["x"]))), case["y"]) <= 1
    assert compare(side.download(pool.bprop(side.upload(case["dy"]))), case["dx"]) <= 1


@recorded("upsample")
def test_upsampling(case, side):
    np.testing.assert_array_equal(side.download(NearestUpsample().fprop(side.upload(case["x"]))), case["y"])


@recorded("argsort_backward")
def test_argsort_gradient(case, side):
    dy, indices = side.upload(case["dy"]), side.upload(case["indices"])
    dx = Argsort().bprop(dy, indices=indices, input_shape=(len(case["dy"]), case["params"]["width"]))
    assert side.download(dx).tobytes() == case["dx"].tobytes()


def check_aggregate(case, side, pool):
    arrays = [side.upload(case[name]) for name in ("lower", "weights") if name in case]
    upper, upper_weights = Aggregate(**case["params"], pool=pool).fprop(*arrays)
    assert compare(side.download(upper), case["upper"]) <= 1
    assert compare(side.download(upper_weights), case["upper_weights"]) <= 1


@recorded("aggregate")
def test_aggregate(case, side):
    check_aggregate(case, side, pool=False)


@recorded("pool_aggregate")
def test_aggregate_with_pooling(case, side):
    check_aggregate(case, side, pool=True)


@recorded("unpool")
def test_backtrack(case, side):
    lower = side.upload(case["lower"])
    assert Backtrack(**case["params"]).fprop(side.upload(case["upper"]), lower) is lower
    assert compare(side.download(lower), case["lower_after"]) <= 1


@recorded("max_pool3d")
def test_channel_max_pool(case, side):
    maxima, indices = ChannelMaxPool(**case["params"]).fprop(side.upload(case["x"]))
    assert compare(side.download(maxima), case["maxima"], exact=True) == 0
    assert compare(side.download(indices), case["indices"]) == 0


@recorded("radial_mask")
def test_radial_mask(case, side):
    mask, corr = RadialMask(case["params"]["radius"], strength=case["params"]["alpha"]), side.upload(case["corr"])
    assert mask.fprop(corr, side.upload(case["targets"]), out=corr) is corr
    assert compare(side.download(corr), case["corr_after"]) <= 1


@recorded("merge")
def test_merge_matches(case, side):
    merged = side.upload(case["merged"])
    assert MergeMatches(**case["params"]).fprop(side.upload(case["corres"]), case["rot"], merged) is merged
    assert compare(side.download(merged), case["merged_after"], exact=True) == 0
