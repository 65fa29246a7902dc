"""The modules and operators that are derived from a user's layer."""

import copy
import inspect
import io
from dataclasses import dataclass

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import pycudaops
from pycudaops.extend import Layer, Op
from pycudaops.interop import torch as nn
from pycudaops.runtime.arrays.torch import TENSORS
from tests.extend.examples import Gate, GateForward


@pytest.fixture
def inputs(torch_device):
    torch.manual_seed(0)
    return [torch.randn(3, 4, dtype=torch.float64).to(torch_device).requires_grad_() for _ in "xg"]


def expected(x, g, sharpness=1.0):
    return torch.tanh(sharpness * x * g)


def test_the_class_follows_the_layer():
    kind = nn.module_for(Gate)
    assert kind is nn.module_for(Gate)
    assert inspect.signature(kind) == inspect.signature(Gate)
    assert repr(kind(label=(2, 3))) == "Gate(label=(2, 3))"
    assert str(torch.ops.pycudaops.user_gate.default._schema).endswith(
        "(Tensor x, Tensor g, Scalar sharpness, str settings) -> Tensor"
    )
    assert nn.module_for(pycudaops.Argsort) is nn.Argsort


def test_gradients_of_two_inputs_that_are_not_linear(inputs):
    module = nn.module_for(Gate)()
    assert_close(module(*inputs, sharpness=0.5), expected(*inputs, 0.5))
    assert torch.autograd.gradcheck(lambda x, g: module(x, g, sharpness=0.5), inputs)
    torch.library.opcheck(torch.ops.pycudaops.user_gate, (*inputs, 0.5, module._settings))
    x, g = (tensor.detach() for tensor in inputs)
    torch.library.opcheck(torch.ops.pycudaops.user_gate_backward, (x, x, g, x, 0.5, module._settings, x.shape))
    each = torch.vmap(torch.func.grad(lambda x, g: module(x, g).sum(), argnums=1))(x, g)
    assert_close(each, torch.autograd.grad(expected(*inputs).sum(), inputs[1])[0])


def test_derivatives_that_it_lacks_are_refused(inputs):
    module = nn.module_for(Gate)()
    (dx,) = torch.autograd.grad(module(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="Gate: forward mode and second derivatives need"):
        dx.sum().backward()
    with pytest.raises(NotImplementedError, match="Gate: forward mode"):
        torch.func.jvp(module, tuple(inputs), tuple(inputs))


@pytest.mark.slow
def test_it_compiles(inputs):
    compiled = torch.compile(nn.module_for(Gate)(), fullgraph=True, dynamic=True, backend="aot_eager")
    results = [function(*inputs, sharpness=0.5) for function in (compiled, expected)]
    assert_close(*((y, torch.autograd.grad(y.sum(), inputs)) for y in results))


def test_it_pickles(inputs):
    model = torch.nn.ModuleList([nn.module_for(Gate)(label=7)]).eval()
    torch.save(model, file := io.BytesIO())
    for (twin,) in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)):
        assert (type(twin), twin.label, twin.training) == (nn.module_for(Gate), 7, False)
        assert_close(twin(*inputs), expected(*inputs))


def test_a_layer_with_no_gradient_and_a_name_that_is_taken():
    @dataclass(frozen=True)
    class Round(Op):
        infer = plan = lambda self, x: x

        def reference(self, x):
            return x.round()

    class Gate(Layer[Round]):
        def __init__(self):
            super().__init__(Round())

    nn.module_for(globals()["Gate"])
    module = nn.module_for(Gate)()
    assert module(torch.tensor([1.4])).item() == torch.ops.pycudaops.user_gate_2(torch.tensor([0.6]), "{}").item() == 1
    with pytest.raises(ValueError, match="x requires a gradient, but gets none"):
        module(torch.ones(1, requires_grad=True))


def test_what_cannot_be_a_module_is_refused():
    class Unnamed(Layer):
        def __init__(self):
            super().__init__(GateForward())

    for given, message in [
        (Gate(), "must be a subclass of pycudaops.extend.Layer"),
        (Unnamed, r"class Unnamed\(Layer\[YourOp\]\)"),
        (pycudaops.Backtrack, "updates an input in place"),
    ]:
        with pytest.raises(TypeError, match=message):
            nn.module_for(given)
    with pytest.raises(TypeError, match="for PyTorch they must be numbers"):
        nn.module_for(Gate)(label=object())


def test_the_fake_rule_is_the_layers_own_check():
    with pytest.raises(ValueError, match="Argsort: k is 9, but must be at most the width of x, 3"):
        nn.Argsort(9)(torch.empty(3, device="meta"))


class Without:
    """A module of PyTorch's as we would see it if one name were gone. PyTorch itself keeps the real one."""

    def __init__(self, module, missing):
        self._module, self._missing = module, missing

    def __getattr__(self, name):
        return getattr(object() if name == self._missing else self._module, name)


@pytest.mark.parametrize(
    "missing",
    ["_dispatch_tls_local_include_set", "_dispatch_keys", "_are_functorch_transforms_active", "_current_level"],
)
def test_the_public_route_is_taken_if_a_private_call_is_missing(monkeypatch, torch_device, missing):
    if not hasattr(torch.func, "debug_unwrap"):
        pytest.skip("this PyTorch is older than the public route")
    monkeypatch.setattr(nn.dispatch, "_C", Without(torch._C, missing))
    monkeypatch.setattr(nn.dispatch, "forward_ad", Without(forward_ad, missing))
    module, x = nn.GaussianPool(2), torch.rand(1, 2, 4, 4, dtype=torch.float64, device=torch_device, requires_grad=True)
    assert torch.autograd.gradcheck(module, x, check_forward_ad=True)
    assert_close(torch.func.grad(lambda x: module(x).sum())(x), torch.full_like(x, 0.25))


def test_the_current_stream_is_found_without_its_private_call(monkeypatch, cuda):
    x = torch.rand(1, 2, 4, 4, device=cuda)
    wanted = nn.GaussianPool(2)(x)
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream")
    monkeypatch.delitem(vars(TENSORS), "_current_stream")
    assert_close(pycudaops.GaussianPool(2).fprop(x), wanted)
