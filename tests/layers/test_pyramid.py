"""Aggregate and Backtrack: their rules cell by cell, and the faults of the original kernels."""

from itertools import product
from math import ceil, prod

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pycudaops import Aggregate, Backtrack
from pycudaops.extend import round_up
from pycudaops.extend.derivatives import gradient_of
from pycudaops.layers.pyramid import reference
from pycudaops.layers.pyramid.level import Level
from pycudaops.testing.checks.attempts import run_case
from pycudaops.testing.checks.compare import compare, generator_for
from pycudaops.testing.declarations.aggregate import aggregate_case
from pycudaops.testing.declarations.backtrack import backtrack_case
from tests.planning import plan_of

shapes = st.tuples(st.integers(1, 5), st.integers(1, 5), st.integers(1, 7), st.integers(1, 7))
levels = st.integers(1, 4)


def steps(level):
    a, b = (0, 1) if level == 1 else (2 ** (level - 2),) * 2
    return [(i, j, y, x) for (i, y), (j, x) in product([(a, 1), (-b, -1)], repeat=2)]


def inside(index, shape):
    return all(0 <= n < size for n, size in zip(index, shape, strict=False))


def window(y, x, sides):
    return [at for at in product(range(2 * y - 1, 2 * y + 2), range(2 * x - 1, 2 * x + 2)) if inside(at, sides)]


@given(levels, shapes, st.booleans(), st.sampled_from([0, 0.9, 1]))
def test_aggregate_follows_its_rules_cell_by_cell(level, shape, pool, norm):
    case = aggregate_case(Aggregate(level, norm=norm, pool=pool), "fprop", shape, "float64", "awkward")
    lower, weights = case.inputs(generator_for(case))
    upper, upper_weights = case.results([lower, weights])
    expected = np.empty_like(upper)
    for cell in np.ndindex(upper.shape):
        total = present = score = 0.0
        for step in steps(level):
            i, j, y, x = np.add(cell, step)
            if inside((i, j), shape):
                total += (weight := float(weights[i, j]))
                places = window(y, x, shape[2:]) if pool else [(y, x)] * inside((y, x), shape[2:])
                value = float(np.max([lower[i, j][at] for at in places], initial=-np.inf))
                if places and not (pool and value == -np.inf):
                    present, score = present + weight, score + weight * value
        divisor = total * (present / total) ** norm if present < total else total
        expected[cell] = score / divisor if divisor else 0
        assert upper_weights[cell[:2]] == np.float32(total)
    assert compare(upper, expected) <= 1


@given(levels, shapes, st.booleans())
def test_backtrack_follows_its_rules_cell_by_cell(level, shape, exclude):
    case = backtrack_case(Backtrack(level, exclude_borders=exclude), shape)
    upper, lower = case.inputs(generator_for(case))
    expected = lower.copy()
    for cell in np.ndindex(*shape[:2], *upper.shape[2:]):
        before, after = lower[cell[:2]], expected[cell[:2]]
        if places := [at for at in window(*cell[2:], np.subtract(shape[2:], exclude)) if before[at] > -np.inf]:
            winner = max(places, key=before.__getitem__)
            parents = [tuple(np.subtract(cell, step)) for step in steps(level)]
            gain = max([0, *(upper[at] for at in parents if inside(at, upper.shape) and upper[at] > 0)])
            after[winner] = max(after[winner], before[winner] + np.float32(gain))
    np.testing.assert_array_equal(case.results([upper, lower])[0], expected)


@pytest.mark.parametrize("pool", [True, False])
@pytest.mark.parametrize("level", [1, 2])
def test_gradient_matches_finite_differences(level, pool):
    rng, layer = np.random.default_rng(0), Aggregate(level, pool=pool)
    lower, weights = rng.standard_normal((3, 4, 6, 7)), rng.uniform(0.5, 2, (3, 4)).astype(np.float32)
    if pool:
        lower[1, 2, :4, :4] = -np.inf
    dupper, direction = rng.standard_normal(layer.fprop(lower, weights)[0].shape), rng.standard_normal(lower.shape)
    ahead, behind = (layer.fprop(lower + h * direction, weights, inference=True)[0] for h in (1e-6, -1e-6))
    assert np.vdot(layer.bprop(dupper), direction) == pytest.approx(np.vdot(dupper, ahead - behind) / 2e-6, rel=1e-6)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(levels, st.tuples(st.integers(1, 9), st.integers(1, 30), st.integers(1, 40), st.integers(1, 40)), st.booleans())
def test_kernels_on_any_shape(gpu_name, level, shape, flag):
    shape = (min(shape[0], 1 + 20000 // np.prod(shape[1:]).item()), *shape[1:])
    cases = [aggregate_case(Aggregate(level, pool=flag), method, shape, offset=1) for method in ("fprop", "bprop")]
    for case in (*cases, backtrack_case(Backtrack(level, exclude_borders=flag), shape, offset=1)):
        assert run_case(case, emulate=gpu_name is None) <= 1, case


def test_slabs_do_not_change_a_result(monkeypatch):
    cases = [aggregate_case(Aggregate(2), method, (7, 3, 6, 5), data="awkward") for method in ("fprop", "bprop")]
    cases.append(backtrack_case(Backtrack(1), (7, 3, 6, 5)))
    whole = [case.results(case.inputs(generator_for(case)))[0] for case in cases]
    monkeypatch.setattr(reference, "_SLAB_ELEMENTS", 200)
    for case, expected in zip(cases, whole, strict=True):
        np.testing.assert_array_equal(case.results(case.inputs(generator_for(case)))[0], expected)


@pytest.mark.parametrize("sides", [(1, 1), (2, 9), (9, 1), (0, 3)])
def test_weights_do_not_depend_on_the_maps(side, sides):
    _, weights = Aggregate(1).fprop(side.upload(np.ones((2, 2, *sides), np.float32)))
    assert side.download(weights).tolist() == [[1, 2, 1], [2, 4, 2], [1, 2, 1]]


def test_position_past_the_last_pooled_row_has_a_value(side):
    lower = np.zeros((1, 1, 2, 2), np.float32)
    lower[..., 1, 1] = 5
    assert side.download(Aggregate(1).fprop(side.upload(lower))[0])[0, 0].tolist() == [[5]]


def test_bprop_takes_weights_only_from_the_call_that_gave_lower(side):
    rng, layer = np.random.default_rng(1), Aggregate(2)
    lower, dupper = (rng.standard_normal(shape, np.float32) for shape in ((3, 3, 4, 4), (3, 3, 2, 2)))
    weights = rng.uniform(1, 9, (3, 3)).astype(np.float32)
    weighted, plain = (Aggregate(2).bprop(dupper, lower=lower, weights=given) for given in (weights, None))
    assert not np.allclose(weighted, plain)
    layer.fprop(side.upload(lower), side.upload(weights))
    assert compare(side.download(layer.bprop(side.upload(dupper))), weighted) <= 1
    assert compare(side.download(layer.bprop(side.upload(dupper), lower=side.upload(lower))), plain) <= 1


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_negative_scores_pass_down(side, dtype):
    lower, upper = np.array([[[[-7, -3], [-5, -4]]]], dtype), np.full((2, 2, 1, 1), -1, dtype)
    backtrack = Backtrack(1, exclude_borders=False)
    np.testing.assert_array_equal(side.download(backtrack.fprop(side.upload(upper), side.upload(lower))), lower)

    lower, upper = np.full((1, 1, 4, 4), -9, dtype), np.full((2, 2, 2, 2), 2, dtype)
    lower[..., 2, 2] = -3
    after = side.download(backtrack.fprop(side.upload(upper), side.upload(lower)))
    assert (after[0, 0, 2, 2], after[0, 0, 0, 0]) == (-1, -7)


@pytest.mark.parametrize("shape", [(6, 6, 120, 90), (1, 1, 300, 300)], ids=["bands", "tiles"])
def test_windows_see_the_map_as_it_was(side, shape):
    """Each winner is on a corner of the next window, and would win that too once it had its gain."""
    lower = np.zeros(shape, np.float32)
    lower[..., 1::2, 1::2] = np.add.outer(np.arange(shape[2] // 2), np.arange(shape[3] // 2)) + 1
    upper = np.full(Level.above(shape, 1).upper, 1000, np.float32)
    for _ in range(2):
        after = side.download(Backtrack(1, exclude_borders=False).fprop(side.upload(upper), side.upload(lower)))
        np.testing.assert_array_equal(after, np.where(lower > 0, lower + 1000, 0))


def test_a_map_of_2050_by_2050(device):
    case = backtrack_case(Backtrack(1), (1, 1, 2050, 2050), data="ties")
    inputs = case.inputs(generator_for(case))
    after = case.layer.fprop(*map(device.upload, inputs))
    assert compare(device.download(after), case.results(inputs)[0], exact=True) == 0


def test_bad_upper_leaves_lower_untouched(side):
    lower = side.upload(np.ones((2, 3, 4, 4), np.float32))
    with pytest.raises(ValueError, match="upper has shape"):
        Backtrack(1).fprop(side.upload(np.ones((2, 3, 2, 2), np.float32)), lower)
    assert (side.download(lower) == 1).all()


def test_lower_must_be_writable():
    with pytest.raises(ValueError, match="lower is read-only"):
        Backtrack(2).fprop(np.ones((2, 3, 2, 2)), np.broadcast_to(1.0, (2, 3, 4, 4)))


@settings(max_examples=500)
@given(st.tuples(*[st.integers(0, 17).flatmap(lambda bits: st.integers(1, 2**bits))] * 4), st.sampled_from([2, 4, 8]))
def test_scratch_is_under_a_twentieth_of_the_input(shape, itemsize):
    lower, upper = (shape, f"f{itemsize}"), (Level.above(shape, 1).upper, f"f{itemsize}")
    for plan in (
        plan_of(Backtrack(1).op, upper, lower),
        plan_of(gradient_of(Aggregate(1).op, shape), upper, lower, None),
    ):
        assert plan.scratch_bytes <= round_up(ceil(0.05 * itemsize * prod(shape)), 256)
