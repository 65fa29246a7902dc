"""Walks what every layer declares."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from pycudaops.testing.checks.attempts import Checks
from pycudaops.testing.checks.compare import generator_for
from pycudaops.testing.declarations import all_declarations

DECLARATIONS = all_declarations()
CASES = {f"{name}-{i}": case for name, found in DECLARATIONS.items() for i, case in enumerate(found.cases())}
BAD_CALLS = [(name, bad) for name, found in DECLARATIONS.items() for bad in found.bad_calls]


@pytest.fixture(scope="module")
def checks(gpu_name):
    return Checks(emulate=gpu_name is None, uses_nvcc=False)  # test_kernels_compile.py runs nvcc.


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name.startswith("Matcher") else ()) for name in CASES]
)
def test_kernels_match_the_definition(name, checks):
    assert checks.case(CASES[name], checks_gradient=False) <= 1, CASES[name]


@pytest.mark.parametrize(("layer", "bad"), BAD_CALLS, ids=[f"{name}-{bad.message}" for name, bad in BAD_CALLS])
def test_bad_calls_are_refused_by_name(layer, bad, side):
    with pytest.raises(bad.error, match=f"{layer}: .*{bad.message}"):
        bad.call(side.upload)


def bits(results):
    return [None if result is None else result.tobytes() for result in results]


@pytest.mark.parametrize("layer", DECLARATIONS)
@pytest.mark.slow
def test_repr_and_pickle_rebuild_the_layer(layer):
    for case in DECLARATIONS[layer].cases():
        inputs = case.inputs(generator_for(case))
        expected = bits(case.results(inputs))
        names = {type(case.layer).__name__: type(case.layer), "inf": np.inf}
        for twin in (pickle.loads(pickle.dumps(case.layer)), eval(repr(case.layer), names)):
            assert bits(replace(case, layer=twin).results(inputs)) == expected
