"""The check of a gradient's definition against differences of the forward one."""

from dataclasses import dataclass

import numpy as np
import pytest

from pycudaops.extend import Case, Op, random_array
from pycudaops.testing.checks.compare import Mismatch, generator_for
from pycudaops.testing.checks.gradients import check_gradient
from pycudaops.testing.declarations import all_declarations

X = random_array(np.random.default_rng(0), (40, 50), "bfloat16")
X[::3] = 0


def check(forward, backward, x=X, **members):
    def op(name, infer, reference, **more):
        return dataclass(frozen=True)(type(name, (Op,), {"infer": infer, "reference": reference, "plan": None, **more}))

    gradient = op("Backward", lambda self, dy, x: x, lambda self, dy, x: backward(dy, x))
    kind = op("Forward", lambda self, x: x, lambda self, x: forward(x), gradient=gradient, **members)
    check_gradient(Case(kind(), "__call__", "", inputs=None), [x])


def single(x):
    return x.astype(np.float32)


def through_the_largest(dy, x):
    return dy[:, None] * (np.arange(x.shape[1]) == x.argmax(axis=1)[:, None])


RIGHT = {
    "smooth": (np.tanh, lambda dy, x: dy / np.cosh(x) ** 2),
    "a kink at 0": (lambda x: np.maximum(x, 0), lambda dy, x: dy * (x > 0)),
    "ties": (lambda x: x.max(axis=1), through_the_largest),
    "steps": (lambda x: np.floor(8 * x) + x, lambda dy, x: dy),
    "an infinite slope": (lambda x: np.sqrt(np.abs(x)), lambda dy, x: dy * np.sign(x) / 2 / np.sqrt(np.abs(x))),
    "in float32": (lambda x: np.sin(single(x)), lambda dy, x: single(dy) * np.cos(single(x))),
    "partly in float32": (lambda x: x * np.sin(single(x)), lambda dy, x: dy * (np.sin(x) + x * np.cos(x))),
    "one sum": (lambda x: np.sum(x**2), lambda dy, x: 2 * dy * x),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_gradient_passes_and_one_that_is_a_little_off_does_not(name):
    forward, backward = RIGHT[name]
    check(forward, backward)
    for wrong in (lambda dy, x: 1.03 * backward(dy, x), lambda dy, x: np.nan * x, lambda dy, x: 0 * x):
        with pytest.raises(Mismatch, match=r"the gradient of x in Backward\.reference is wrong"):
            check(forward, wrong)


def test_one_wrong_element_is_found():
    with pytest.raises(Mismatch):
        check(np.tanh, lambda dy, x: dy / np.cosh(x) ** 2 * (np.arange(x.size) != 77).reshape(x.shape))


def test_a_false_claim_to_be_linear_is_found():
    with pytest.raises(Mismatch, match="Forward is not linear"):
        check(*RIGHT["smooth"], linear=True)


@pytest.mark.parametrize("layer", all_declarations())
def test_our_gradients(layer):
    for case in all_declarations()[layer].cases():
        try:
            check_gradient(case, case.inputs(generator_for(case)))
        except Mismatch as error:
            pytest.fail(f"{case}: {error}")
