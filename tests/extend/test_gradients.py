"""No gradient is dropped: several results, optional inputs, frozen inputs, and gradients that do not fit."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pycudaops import Warp
from pycudaops.extend import ArraySpec, Layer, Op
from tests.extend.examples import Affine, AffineForward, Gate, Multiples

X, G, DY = np.random.default_rng(0).standard_normal((3, 70))


def test_every_result_can_have_a_gradient(side):
    layer = Multiples()
    assert_allclose(list(map(side.download, layer.fprop(side.upload(X)))), [2 * X, 3 * X])
    dy, dg = side.upload(DY), side.upload(G)
    assert_allclose(side.download(layer.bprop(dy, dg)), 2 * DY + 3 * G)
    assert_allclose(side.download(layer.bprop(dy, dtriple=dg)), 2 * DY + 3 * G)
    with pytest.raises(TypeError, match="Multiples: the array dtriple is missing"):
        layer.bprop(dy)
    with pytest.raises(TypeError, match="takes the gradients ddouble, dtriple, once each"):
        layer.bprop(dy, dg, dg)


def test_an_optional_input_that_is_left_out_has_no_gradient(side):
    layer, x, dy = Affine(), side.upload(X), side.upload(DY)
    layer.fprop(x, side.upload(G))
    assert_allclose(list(map(side.download, layer.bprop(dy))), [2 * DY, DY])
    assert_allclose(side.download(layer.fprop(x)), 2 * X)
    dx, dbias = layer.bprop(dy)
    assert dbias is None
    assert_allclose(side.download(dx), 2 * DY)
    assert layer.bprop(dy, out=(dx, None))[0] is dx
    with pytest.raises(TypeError, match=r"out\[1\] is an array, but must be None"):
        layer.bprop(dy, out=(dx, side.upload(X)))


def test_alpha_and_beta_apply_to_each_gradient(side):
    layer, outs = Gate(), (side.upload(X), side.upload(G))
    layer.fprop(side.upload(X), side.upload(G))
    plain = list(map(side.download, layer.bprop(side.upload(DY))))
    layer.bprop(side.upload(DY), out=outs, alpha=0.5, beta=1)
    assert_allclose(list(map(side.download, outs)), 0.5 * np.array(plain) + [X, G])


@pytest.mark.parametrize("wanted", [0, 1])
def test_only_the_wanted_gradient_is_given(side, wanted):
    """`Gate`'s plan always writes both, and `Warp`'s is told which to leave out."""
    images, flow = (np.random.default_rng(0).standard_normal((1, n, 5, 6)).astype(np.float32) for n in (3, 2))
    for layer, names, inputs in ((Gate(), ("x", "g"), (X, G)), (Warp(), ("x", "flow"), (images, flow))):
        dy = layer.fprop(*map(side.upload, inputs))
        both, one = layer.bprop(dy), layer.bprop(dy, wanted=[names[wanted]])
        assert one[1 - wanted] is None
        assert_allclose(side.download(one[wanted]), side.download(both[wanted]), atol=1e-5)
        layer.bprop(dy, wanted=[names[wanted]], out=one, beta=1)
        assert_allclose(side.download(one[wanted]), 2 * side.download(both[wanted]), atol=1e-5)
        with pytest.raises(ValueError, match="the gradient of 'y' is wanted, but the inputs are x, "):
            layer.bprop(dy, wanted=["y"])


def op_with(name="Backward", base=Op, **members):
    return dataclass(frozen=True)(type(name, (base,), {"reference": lambda self, *_: None, "plan": None, **members}))


TWO = {"results": ("dx", "dbias")}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"gradient": "Backward"}, "Forward.gradient is 'Backward', but must be a subclass of Op"),
        ({"gradient": op_with(infer=lambda self, dy, z: dy)}, "Forward.gradient is Backward, which takes z"),
        ({"gradient": op_with(infer=lambda self, dy: dy, results=tuple("abc"))}, "Backward, which has the results"),
        ({"gradient": op_with(infer=lambda self, dy: dy, results=("dbias", "b"))}, "has two gradients for bias"),
        ({"gradient": op_with(infer=lambda self, dy, dout: dy)}, "has two gradients for out"),
        ({"gradient": op_with(infer=lambda self, dy: dy, **TWO)}, "Backward.infer returned .* for each of"),
        (
            {"gradient": op_with(infer=lambda self, dy: (dy, ArraySpec((1,), dy.dtype)), **TWO)},
            r"Backward, which infers float64\[1\] for dbias, but that must be floats of bias's shape, \(70,\)",
        ),
        ({"gradient": op_with(infer=lambda self, dy: (dy, None), **TWO)}, "Backward, which infers None for dbias"),
        ({"constant_results": ("out",)}, "takes a gradient for out, but that is one of the constant_results"),
        ({"constant_results": "out"}, "Forward.constant_results is 'out', but must be a tuple"),
        ({"unbatched_inputs": ("weight",)}, "Forward.unbatched_inputs is"),
        ({"tangent": op_with("Tangent", infer=lambda self, dx: dx)}, "Forward.tangent must be the transpose"),
    ],
)
def test_a_gradient_that_does_not_fit_is_refused_at_first_use(members, message):
    class Misfit(Layer):
        def __init__(self):
            super().__init__(op_with("Forward", AffineForward, **members)())

    with pytest.raises(TypeError, match=message):
        Misfit().fprop(X, G)
