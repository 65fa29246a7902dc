"""Batches of ever new lengths, which share a few plans."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pycudaops import Argsort
from pycudaops.extend import caller
from pycudaops.extend.halves import half_of


@given(st.integers(1, 2**24), st.integers(1, 2**24))
def test_two_halves_cover_a_batch_and_stay_inside_it(count, sample_size):
    assert count / 2 <= half_of(count, sample_size) <= count


@pytest.mark.parametrize(("sample", "axis", "plans"), [((7,), -1, 4 + 4), ((7, 3), 1, 4 + 4), ((7,), 0, 37)])
def test_new_row_counts_are_sorted_with_few_plans(device, monkeypatch, sample, axis, plans):
    made, build = [], caller.build_plan
    monkeypatch.setattr(caller, "build_plan", lambda *arguments: made.append(1) or build(*arguments))
    layer, rng = Argsort(3, axis=axis), np.random.default_rng(0)
    for count in range(3, 40):
        x = rng.standard_normal((count, *sample)).astype(np.float32)
        values, indices = map(device.download, layer.fprop(device.upload(x)))
        order = np.argsort(x, axis, stable=True).take(range(3), axis)
        np.testing.assert_array_equal(indices, order)
        np.testing.assert_array_equal(values, np.take_along_axis(x, order, axis))
    assert len(made) == plans
    with pytest.raises(ValueError, match="k is 3, but must be at most the width of x, 2"):
        layer.fprop(device.upload(np.zeros((2, 2), np.float32)))
