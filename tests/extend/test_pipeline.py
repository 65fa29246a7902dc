"""Ops that are made of other ops."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pycudaops import Argsort, Backtrack
from pycudaops.extend import ArraySpec, Pipeline
from tests.extend.examples import Combine
from tests.planning import plan_of

X = np.random.default_rng(0).standard_normal((3, 33))


@dataclass(frozen=True)
class One(Pipeline):
    method: object

    def stages(self, run, x, *, factor=2.0):
        return self.method(run, x, factor)


@dataclass(frozen=True)
class Two(One):
    results = ("first", "second")


def scaled(run, x, factor):
    return run(Combine(), x, a=factor)


def chain(run, x, factor):
    for _ in range(6):
        x = scaled(run, x, factor)
    return x


def rows_in_reverse(run, x, factor):
    return run.stack([scaled(run, x[2], factor), x[1], scaled(run, x, factor)[0]])


def packed_and_unpacked(run, x, factor):
    values, indices = run(Argsort(3).op, x)
    arrays = [indices, scaled(run, x, factor), values]
    return run.unpack(run.pack(arrays), [ArraySpec(array.shape, array.dtype) for array in arrays])[1]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (chain, 3**6 * X),
        (rows_in_reverse, X[::-1] * [[3], [1], [3]]),
        (packed_and_unpacked, 3 * X),
        (lambda run, x, factor: x, X),
        (lambda run, x, factor: run.each(Combine(), x, a=factor), 3 * X),
        (lambda run, x, factor: run.each(Combine(), x[:0], a=factor), X[:0]),
        (lambda run, x, factor: run.view(scaled(run, x, factor), (9, 11)), 3 * X.reshape(9, 11)),
        (lambda run, x, factor: scaled(run, x[:0], factor), X[:0]),
    ],
)
def test_the_method_gives_the_shapes_the_definition_and_the_plan(side, method, expected):
    op, x = One(method), side.upload(X)
    assert_allclose(side.download(out := op(x, factor=3.0)), expected)
    assert_allclose(side.download(op(x, out=out, alpha=0.5, beta=2, factor=3.0)), 2.5 * expected)


def test_arrays_between_stages_share_memory_and_none_is_copied():
    plan = plan_of(One(chain), ((32,), "float64"))
    assert ([launch.kernel for launch in plan.launches], plan.scratch_bytes) == (["combine"] * 6, 2 * 256)
    plan = plan_of(One(lambda run, x, factor: run.stack([scaled(run, x, factor) for _ in "ab"])), ((32,), "float64"))
    assert ([launch.kernel for launch in plan.launches], plan.scratch_bytes) == (["combine"] * 2, 0)


def test_one_array_may_be_two_results_and_feed_a_later_stage(side):
    twice = Two(lambda run, x, factor: [scaled(run, x, factor)] * 2)
    assert_allclose(list(map(side.download, twice(side.upload(X)))), [2 * X, 2 * X])
    feeding = Two(lambda run, x, factor: (y := scaled(run, x, factor), scaled(run, y, factor)))
    outs = feeding(side.upload(X), out=(side.upload(X), side.upload(X)), beta=1)
    assert_allclose(list(map(side.download, outs)), [3 * X, 5 * X])


def test_stages_for_a_result_that_is_not_wanted_are_left_out():
    @dataclass(frozen=True)
    class FirstOnly(Pipeline):
        def stages(self, run, x):
            return run(Two(lambda run, x, factor: (scaled(run, x, factor), chain(run, x, factor))), x)[0]

    assert len(plan_of(FirstOnly(), ((32,), "float64")).launches) == 1


@pytest.mark.parametrize(
    ("error", "message", "method"),
    [
        (TypeError, r"One.stages returned 3, but must return an array for each of \('out',\)", lambda *_: 3),
        (TypeError, "x of Combine is array", lambda run, x, _: run(Combine(), X)),
        (TypeError, "Combine gets 3 arrays", lambda run, x, _: run(Combine(), x, x, x)),
        (ValueError, "a stacked array has shape", lambda run, x, _: run.stack([x, x[0]])),
        (
            ValueError,
            "PassDown updates lower in place, so a stage must make it",
            lambda run, x, _: run(Backtrack(1).op, run.view(x, (2, 2, 1, 1)), run.view(x, (1, 1, 2, 2))),
        ),
    ],
)
def test_a_wrong_method_is_refused_on_both_sides(side, error, message, method):
    with pytest.raises(error, match=message):
        One(method)(side.upload(X))
