import copy
import pickle
import threading

import pytest

from pycudaops import GaussianPool
from pycudaops.extend import Layer
from pycudaops.legacy import GaussianPoolGPU
from pycudaops.matching import Matcher
from tests.extend.examples import Gate, GateForward


class Halving(GaussianPool):
    def __init__(self, softness):
        super().__init__(3, 2, sigma=softness)
        self.softness, self.lock = softness, threading.Lock()


class Forgetful(Layer[GateForward]):
    def __init__(self, size):
        super().__init__(GateForward())


@pytest.mark.parametrize(
    ("original", "name"),
    [
        (Gate(label=5), "label"),
        (Halving(0.5), "sigma"),
        (Matcher(max_scale=2), "max_scale"),
        (GaussianPoolGPU(1, 1, 6, 6, 3, 2, 3, 1, 1, 0.5, 0.25, 0), "stride_h"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_they_are_shown_copied_and_fixed(original, name):
    for twin in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original)):
        assert (type(twin), repr(twin)) == (type(original), repr(original))
        assert f"{name}={getattr(original, name)!r}" in repr(twin)
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            setattr(twin, name, 1)
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            delattr(twin, name)


def test_a_subclass_keeps_what_it_adds_where_that_can_be_pickled():
    twin = pickle.loads(pickle.dumps(Halving(0.5)))
    assert (twin.softness, hasattr(twin, "lock")) == (0.5, False)


def test_an_argument_that_is_not_kept_is_never_lost_silently():
    with pytest.raises(TypeError, match=r"Forgetful: the constructor must keep its argument in self\.size"):
        pickle.dumps(Forgetful(3))
