"""What the declared cases cannot show. tests/interop/test_correlating.py checks the definitions against oracles."""

import numpy as np
import pytest

from pycudaops import Correlation, CorrelationLookup, Splat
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


def test_a_splats_gradient_does_not_take_a_blended_result_for_its_own(side):
    rng = np.random.default_rng(0)
    x, dy, flow, weights = (rng.random((1, channels, 5, 6), np.float32) + 0.1 for channels in (3, 3, 2, 1))
    plain, blended = Splat(), Splat()
    plain.fprop(x, flow, weights)
    blended.fprop(*map(side.upload, (x, flow, weights)), alpha=3.0)
    for found, expected in zip(blended.bprop(side.upload(dy)), plain.bprop(dy), strict=True):
        assert compare(side.download(found), expected, tolerance=1e-4) <= 1
