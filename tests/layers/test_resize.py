import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pycudaops import GaussianPool, NearestUpsample, Resize
from pycudaops.layers.resize import tiling
from pycudaops.testing.checks.attempts import run_case
from pycudaops.testing.declarations.resize import random_case
from tests.planning import both_plans

KINDS = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area")] + [
    {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    for mode in ("linear", "cubic")
    for align_corners in (False, True)
    for antialias in (False, True)
]


def assert_within_reach(layer, side):
    """The bounds size shared memory, so no tile of either pass may have more sources."""
    (axis,) = layer.op.axes((1, 1, side), np.dtype("float32"))
    taps, weights = axis._taps()
    is_tap = np.ones_like(weights, bool) if axis.has_fixed_taps else taps < axis._windows()[1]
    taps = np.where(is_tap, taps, taps[:, :1]).clip(0, side - 1)
    first, last, inputs = taps.min(axis=1), taps.max(axis=1), np.arange(side)
    spans = (first, last + 1), (np.searchsorted(last, inputs), np.searchsorted(first, inputs, "right"))
    for backward, (starts, ends) in enumerate(spans):
        for count in {1, min(7, len(starts)), min(64, len(starts))}:
            most = (ends[count - 1 :] - starts[: len(starts) - count + 1]).max()
            assert most <= axis.reach(backward).sources_of(count), (layer, side, backward, count)


@settings(max_examples=300)
@given(st.sampled_from(KINDS), st.integers(1, 400), st.integers(1, 400), st.none() | st.floats(0, 0.999))
def test_no_tile_has_more_sources_than_its_bound(kind, side, size, excess):
    sizing = {"size": size} if excess is None else {"scale": (size + excess) / side * (1 + 1e-9)}
    assert_within_reach(Resize(**sizing, **kind, layout="NCW"), side)


@pytest.mark.slow
def test_the_bounds_hold_where_float32_no_longer_tells_pixels_apart():
    assert_within_reach(Resize(2**24 + 2**21, layout="NCW"), 2**23 + 5)


@pytest.fixture
def as_if_large(monkeypatch):
    """Small arrays get tiles too, and several passes over each."""
    monkeypatch.setattr(tiling, "_FEW_LOADS", 0)
    monkeypatch.setattr(tiling, "_LEAST_BLOCKS_WITH_PASSES", 2**-10)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_kernels_on_random_cases(gpu_name, seed, as_if_large):
    assert run_case(random_case(seed), emulate=gpu_name is None) <= 1


@pytest.mark.parametrize("size", [(18, 280), (5, 41)])
def test_a_nan_reaches_only_the_results_that_weigh_it(side, size, as_if_large):
    layer = Resize(size)
    for call, shape in ((layer.fprop, (2, 3, 9, 140)), (layer.bprop, (2, 3, *size))):
        x = np.zeros(shape, np.float16)
        x[0, 1, 1, 1] = x[1, 2, -1, -1] = x[1, 0, 3, 20] = 1024
        weighed = side.download(call(side.upload(x))) != 0
        x[x != 0] = np.nan
        assert weighed.any()
        np.testing.assert_array_equal(np.isnan(side.download(call(side.upload(x)))), weighed)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_new_size_compiles_nothing(layout):
    rng, sources = np.random.default_rng(0), set()
    for rows, columns, *size in (2 ** rng.uniform(0, 14, (200, 4))).astype(int).tolist():
        shape = (1, 4, rows, columns) if layout == "NCHW" else (1, rows, columns, 4)
        plans = both_plans(Resize(size, mode="cubic", antialias=True, layout=layout), [shape], "float16")
        sources |= {launch.source for plan in plans for launch in plan.launches}
    assert len(sources) == 2


def test_volumes_and_signals_are_filtered_along_each_side_in_turn():
    x = np.random.default_rng(0).standard_normal((2, 3, 7, 8, 9))
    pooling = {"window": (3, 4, 2), "stride": (2, 1, 3), "padding": (1, (0, 2), 1), "sigma": (1, 2, 3)}
    for kind, sides in (
        (GaussianPool, pooling),
        (NearestUpsample, {"scale": (2, 1, 3)}),
        (Resize, {"size": (9, 3, 5)}),
    ):
        expected = x
        for axis in range(3):
            signals = kind(**{name: [values[axis]] for name, values in sides.items()}, layout="NCW")
            lines = np.moveaxis(expected, 2 + axis, -1)
            made = signals.fprop(lines.reshape(2, -1, lines.shape[-1]))
            expected = np.moveaxis(made.reshape(*lines.shape[:-1], -1), -1, 2 + axis)
        np.testing.assert_allclose(kind(**sides, layout="NCDHW").fprop(x), expected, atol=1e-12)
        last = kind(**sides, layout="NDHWC").fprop(np.moveaxis(x, 1, -1))
        np.testing.assert_allclose(np.moveaxis(last, -1, 1), expected, atol=1e-12)
