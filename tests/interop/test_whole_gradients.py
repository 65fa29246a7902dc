"""PyTorch gets every gradient of a user's layer, or an error."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from pycudaops.extend import Layer, Op
from pycudaops.interop import torch as nn
from tests.extend.examples import Affine, Declared, Gate, Multiples, Uncovered
from tests.interop.test_torch import Calls


def leaves(count, device="cpu", shape=(3, 4)):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64).to(device).requires_grad_() for _ in range(count)]


def our_calls(function, *arguments):
    with Calls() as calls:
        function(*arguments)
    return [(operator, given) for operator, given in calls.seen if operator.namespace == "pycudaops"]


def layer_of(op):
    class Users(Layer[type(op)]):
        def __init__(self):
            super().__init__(op)

    return nn.module_for(Users)()


def test_both_results_reach_the_input_on_every_call(card):
    module, (x,) = nn.module_for(Multiples)(), leaves(1, card.device)
    for _ in range(8):
        double, triple = module(x)
        for loss, slope in ((double + triple, 5), (double, 2), (triple, 3)):
            assert_close(torch.autograd.grad(loss, x, torch.ones_like(x), retain_graph=True)[0], slope + 0 * x)
    assert card.replayed


@pytest.mark.slow
def test_two_linear_results_have_every_derivative(torch_device):
    module, (x,) = nn.module_for(Multiples)(), leaves(1, torch_device)
    assert torch.autograd.gradcheck(module, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: torch.mul(*module(x)), x, check_fwd_over_rev=True)
    torch.library.opcheck(torch.ops.pycudaops.user_multiples, (x, "{}"))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_result_that_the_gradient_lacks_is_an_error_only_when_it_is_needed(compiles, torch_device):
    module, (x,) = layer_of(Uncovered()), leaves(1, torch_device)
    module = torch.compile(module, fullgraph=True, backend="aot_eager") if compiles else module
    assert_close(torch.autograd.grad(module(x)[0].sum(), x)[0], 2 + 0 * x)
    for loss in (lambda double, triple: double + triple, lambda double, triple: triple):
        with pytest.raises(NotImplementedError, match=r"Users: .*result triple .* Give that op the input dtriple"):
            loss(*module(x)).sum().backward()


def test_the_same_holds_under_transforms_unless_the_result_is_declared_constant():
    uncovered, declared, (x,) = layer_of(Uncovered()), layer_of(Declared()), leaves(1, shape=(3,))
    assert_close(torch.func.jacrev(lambda x: uncovered(x)[0])(x), 2 * torch.eye(3, dtype=x.dtype))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        with pytest.raises(NotImplementedError, match="result triple"):
            transform(uncovered)(x)
        assert_close(transform(lambda x: sum(declared(x)))(x), 2 * torch.eye(3, dtype=x.dtype))
    assert not declared(x)[1].requires_grad


def test_the_gradient_of_a_tangent_takes_the_input_and_not_its_change():
    module, (lower, change) = nn.Aggregate(1), leaves(2, shape=(3, 3, 5, 5))
    dupper = torch.randn_like(upper := module(lower)[0]).requires_grad_()
    (expected,) = torch.autograd.grad(upper, lower, dupper, create_graph=True)
    (tangent,) = torch.autograd.grad(expected, dupper, change, create_graph=True)
    assert_close(torch.autograd.grad(tangent, change, dupper)[0], expected)


def test_a_learned_scalar_is_refused():
    module, (x, g), sharpness = nn.module_for(Gate)(), leaves(2), torch.nn.Parameter(torch.tensor(0.5))
    with pytest.raises(ValueError, match=r"Gate: sharpness requires a gradient.*make it an input of GateForward"):
        module(x, g, sharpness=sharpness)
    with pytest.raises(ValueError, match="make it an input"):
        torch.func.grad(lambda scalar: module(x, g, sharpness=scalar).sum())(torch.tensor(0.5))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="make it an input"):
        module(x, g, sharpness=forward_ad.make_dual(torch.tensor(0.5), torch.tensor(1.0)))
    assert_close(module(x, g, sharpness=sharpness.detach()), module(x, g, sharpness=0.5))


def test_an_input_with_no_gradient_is_refused_by_the_operator_and_in_forward_mode():
    module, corr, targets = nn.RadialMask(1.0), torch.rand(2, 2, 3, 3), torch.rand(2, 2, 2)
    with pytest.raises(ValueError, match="RadialMask: targets requires a gradient, but gets none"):
        torch.func.jvp(module, (corr, targets), (corr, targets))
    with pytest.raises(ValueError, match="RadialMask: targets requires a gradient, but gets none"):
        torch.ops.pycudaops.radial_mask(corr, targets.requires_grad_(), module._settings).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_an_optional_input(count, card):
    module, inputs = nn.module_for(Affine)(), leaves(count, card.device)
    assert torch.autograd.gradcheck(module, inputs, fast_mode=True)
    for operator, given in our_calls(lambda: module(*inputs).sum().backward()):
        given = [each.detach() if torch.is_tensor(each) else each for each in given]
        torch.library.opcheck(operator, given, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_frozen_inputs_gradient_is_not_made(frozen, compiles, torch_device):
    inputs, module = leaves(2, torch_device, shape=(1, 2, 4, 5)), nn.Warp()
    expected = torch.autograd.grad(module(*inputs).square().sum(), inputs)[1 - frozen]
    inputs[frozen].requires_grad_(False)
    function = torch.compile(module, fullgraph=True) if compiles else module
    assert_close(torch.autograd.grad(function(*inputs).square().sum(), inputs[1 - frozen])[0], expected)
    _, (operator, given) = our_calls(lambda: module(*inputs).sum().backward())
    assert operator(*given)[frozen] is None


@dataclass(frozen=True)
class ScaleBackward(Op):
    results = ("dweight", "dx")  # Their names, and not their order, say whose they are.
    plan = None

    def infer(self, dy, x, weight):
        return weight, x

    def reference(self, dy, x, weight):
        return (dy * x).sum(axis=0), dy * weight


@dataclass(frozen=True)
class Scale(Op):
    gradient = ScaleBackward
    batch_axis = 0
    unbatched_inputs = ("weight",)
    plan = None

    def infer(self, x, weight):
        x.require_axes("rows", "columns")
        weight.require_shape(x.shape[1:])
        return x

    def reference(self, x, weight):
        return np.multiply(x, weight)


def test_vmap_is_one_call_unless_a_shared_input_varies_or_needs_a_gradient_for_each_sample():
    module, x, weights = layer_of(Scale()), torch.randn(3, 5, 4), torch.randn(5, 4)

    def gradient(function, argument):
        return torch.func.grad(lambda *inputs: function(*inputs).sin().sum(), argument)

    for transform, axes, calls in [
        (lambda function: function, (1, None), 1),
        (lambda function: function, (1, 0), 5),
        (lambda function: gradient(function, 0), (1, None), 1 + 1),
        (lambda function: gradient(function, 1), (1, None), 1 + 5),
    ]:
        inputs = x, weights[0] if axes[1] is None else weights
        assert_close(torch.vmap(transform(module), axes)(*inputs), torch.vmap(transform(torch.mul), axes)(*inputs))
        assert len(our_calls(torch.vmap(transform(module), axes), *inputs)) == calls


def test_the_warm_path_takes_scalars_and_tells_apart_what_differs(card):
    module, (x, g) = nn.module_for(Gate)(), leaves(2, card.device, shape=(4, 4))
    with torch.no_grad():
        for sharpness in (0.5, 2, -1.0):
            for first, second in ((x, g), (g, x), (x.T, g), (x[1:], g[:3]), (x._neg_view(), g)):
                assert_close(module(first, second, sharpness=sharpness), torch.tanh(sharpness * first * second))
        assert len(card.replayed) == 2 + 2 * 3 - 1
        with pytest.raises(ValueError, match="Gate: g has shape"):
            module(x, g[1:])


@pytest.mark.parametrize("images", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("motion", [torch.bfloat16, torch.float16, torch.float64])
def test_any_floating_flow_goes_with_any_image(images, motion, torch_device):
    """The image is wider than a 16-bit position could tell the pixels of."""
    x = torch.rand(1, 1, 2, 3000, device=torch_device).to(images).requires_grad_()
    flow = torch.rand(1, 2, 2, 3000, device=torch_device).to(motion).requires_grad_()
    found, expected = nn.Warp()(x, flow), nn.Warp()(x.double(), flow.double())
    assert_close(found, expected.to(images))
    for ours, exact in zip(*(torch.autograd.grad(y.sum(), (x, flow)) for y in (found, expected)), strict=True):
        assert_close(ours, exact, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_weights_and_targets_may_have_the_type_of_a_whole_model(dtype, card):
    volume = torch.rand(2, 3, 4, 5, device=card.device)
    for module, shape in ((nn.Aggregate(1), (2, 3)), (nn.RadialMask(1.0), (2, 3, 2))):
        other = torch.rand(shape, device=card.device).to(dtype)
        assert_close(module(volume, other), module(volume, other.float()), rtol=0, atol=0)
