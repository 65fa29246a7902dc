"""The modules, and the operators behind them."""

import inspect
import io
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import pycudaops
from pycudaops.interop import torch as nn

# A module, the shape of its input, and that of its float32 second input.
CASES = {
    "pool": (nn.GaussianPool((3, 2), 2, 1, sigma=(1.5, np.inf), padding_mode="reflect"), (2, 3, 5, 4), None),
    "pool CHWN": (nn.GaussianPool(3, 1, mean=0.5, normalize=None, layout="CHWN"), (2, 4, 4, 3), None),
    "blur": (nn.BlurPool(3, 4), (2, 3, 4, 5), None),
    "upsample": (nn.NearestUpsample((2, 3)), (2, 3, 2, 2), None),
    "resize": (nn.Resize(scale=(1.7, 0.6), mode="cubic", antialias=True), (2, 2, 3, 4), None),
    "resize volume": (nn.Resize((3, 2, 4), align_corners=True, layout="NCDHW"), (2, 2, 2, 3, 2), None),
    "blur volume": (nn.BlurPool(), (2, 2, 3, 3, 4), None),
    "sort": (nn.Argsort(), (7,), None),
    "top": (nn.Argsort(2, descending=True), (2, 3, 5), None),
    "top of axis": (nn.Argsort(2, axis=0, index_type="int64"), (4, 3), None),
    "channels": (nn.ChannelMaxPool(3, 2), (2, 3, 5, 6), None),
    "aggregate": (nn.Aggregate(1), (2, 2, 4, 5), (2, 2)),
    "aggregate 2": (nn.Aggregate(2, norm=0.5), (3, 2, 3, 4), None),
    "aggregate unpooled": (nn.Aggregate(2, pool=False), (2, 3, 3, 3), (2, 3)),
    "mask": (nn.RadialMask(1.5, strength=0.7), (2, 2, 3, 4), (2, 2, 2)),
}
every_case = pytest.mark.parametrize("name", CASES)
IMAGES = ["pool", "blur", "upsample", "resize", "resize volume", "blur volume"]


def make(name, device, dtype=torch.float64, batch=()):
    module, shape, other = CASES[name]
    torch.manual_seed(0)
    x = torch.randn(batch + shape, dtype=torch.float64).to(device, dtype).requires_grad_()
    return module, (x, *([torch.rand(batch + other).to(device) + 0.5] if other else []))


def first(results):
    return results[0] if isinstance(results, tuple) else results


def with_gradient(function, inputs):
    results = function(*inputs)
    dy = torch.arange(first(results).numel(), device=inputs[0].device).cos().view(first(results).shape)
    return results, torch.autograd.grad(first(results), inputs[0], dy.to(inputs[0].dtype))[0]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", [name for name in nn.__all__ if name in pycudaops.__all__])
def test_arguments_are_the_layers(name):
    assert inspect.signature(getattr(nn, name)) == inspect.signature(getattr(pycudaops, name))


@pytest.mark.parametrize("name", [name for name in CASES if "blur" not in name])
def test_results_are_the_layers(name, torch_device):
    module, inputs = make(name, torch_device)
    layer = eval(repr(module), vars(pycudaops) | {"inf": np.inf})
    expected = layer.fprop(*(tensor.detach().cpu().numpy() for tensor in inputs))
    expected = tuple(map(torch.tensor, expected)) if isinstance(expected, tuple) else torch.tensor(expected)
    assert_close(module(*inputs), expected, check_device=False, rtol=1e-12, atol=1e-6 if "agg" in name else 1e-12)
    assert not module.state_dict()


@pytest.mark.slow
@every_case
def test_opcheck_of_both_operators(name, torch_device):
    with Calls() as calls:
        with_gradient(*make(name, torch_device))
    ours = [(operator, args) for operator, args in calls.seen if operator.namespace == "pycudaops"]
    assert len(ours) == 2
    for operator, (x, *others) in ours:
        others = [other.detach() if torch.is_tensor(other) else other for other in others]
        torch.library.opcheck(operator, (x.detach().requires_grad_(), *others))


@pytest.mark.slow
@every_case
def test_derivatives_of_two_orders_in_both_modes(name, torch_device):
    module, (x, *others) = make(name, torch_device)
    assert torch.autograd.gradcheck(lambda x: first(module(x, *others)), x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: first(module(x, *others)) ** 2, x, check_fwd_over_rev=True)


def test_second_derivative_through_windows_without_a_value(torch_device):
    module, (x, weights) = make("aggregate", torch_device)
    hidden = torch.zeros_like(x).index_fill(2, torch.tensor([0, 1], device=torch_device), -torch.inf)
    assert torch.autograd.gradgradcheck(lambda x: module(x + hidden, weights)[0], x)


@every_case
def test_vmap_and_gradients_for_each_sample(name, torch_device):
    module, (x, *others) = make(name, torch_device, batch=(3,))

    def loss(*inputs):
        return first(module(*inputs)).sin().sum()

    for function in (module, torch.func.grad(loss)):
        each = [function(x[i], *(other[i] for other in others)) for i in range(3)]
        stacked = tuple(map(torch.stack, zip(*each, strict=True))) if isinstance(each[0], tuple) else torch.stack(each)
        assert_close(torch.vmap(function, (-1, *[0] * len(others)))(x.movedim(0, -1), *others), stacked)
    shared = [other[0] for other in others]
    assert_close(first(torch.vmap(lambda x: module(x, *shared))(x))[2], first(module(x[2], *shared)))
    assert_close(torch.func.jacfwd(loss)(x[0], *shared), torch.func.jacrev(loss)(x[0], *shared))


@every_case
def test_export_saves_and_loads_with_free_sizes(name, torch_device):
    module, inputs = make(name, torch_device)
    free = [dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in inputs]
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=free), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    larger = (torch.cat([inputs[0], 2 * inputs[0]], dim=-1), *inputs[1:])
    for given in (inputs, larger):
        assert_close(with_gradient(loaded, given), with_gradient(module, given))


@pytest.mark.slow
def test_all_compile_as_one_graph(torch_device):
    cases = [make(name, torch_device, torch.float32) for name in CASES]
    cases += [(cases[2][0], (cases[2][1][0].detach().contiguous(memory_format=torch.channels_last).requires_grad_(),))]

    def run(arguments):
        return [module(*inputs) for (module, _), inputs in zip(cases, arguments, strict=True)]

    def results_and_gradients(function):
        results = function([inputs for _, inputs in cases])
        loss = sum(first(result).sin().sum() for result in results)
        return results, torch.autograd.grad(loss, [inputs[0] for _, inputs in cases])

    for options in ({"dynamic": True, "backend": "aot_eager"}, {}):
        assert_close(results_and_gradients(torch.compile(run, fullgraph=True, **options)), results_and_gradients(run))


@every_case
def test_tracers_see_the_operator(name, torch_device):
    module, inputs = make(name, torch_device)
    assert "torch.ops.pycudaops." in torch.fx.symbolic_trace(module).code
    assert "torch.ops.pycudaops." in make_fx(module)(*inputs).code
    y = first(module(*inputs))
    (rows,) = torch.autograd.grad(y, inputs[0], torch.stack([y, -y]), is_grads_batched=True, retain_graph=True)
    assert_close(rows[1], torch.autograd.grad(y, inputs[0], -y)[0])


@every_case
def test_any_strides_and_the_inputs_type_under_autocast(name, torch_device):
    for dtype in (torch.bfloat16, torch.float32):
        module, inputs = make(name, torch_device, dtype)
        strided = [torch.stack([tensor, tensor], dim=-1)[..., 0] for tensor in inputs]
        with torch.autocast(torch_device, torch.float16):
            results, gradient = with_gradient(module, strided)
        assert first(results).dtype == gradient.dtype == dtype
        assert_close((results, gradient), with_gradient(module, inputs), rtol=0, atol=0)


@pytest.mark.parametrize("name", IMAGES)
def test_channels_last_is_kept_with_no_copy(name, torch_device):
    module, (x,) = make(name, torch_device, torch.float32)
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    last = x.detach().contiguous(memory_format=layout).requires_grad_()
    with Calls() as calls:
        y = module(last)
        (dx,) = torch.autograd.grad(y, last, y)
    assert {operator.namespace for operator, _ in calls.seen if "detach" not in str(operator)} == {"pycudaops"}
    for operator, (given, *others) in calls.seen:
        if operator.namespace == "pycudaops":
            torch.library.opcheck(operator, (given.detach().requires_grad_(), *others))
    assert module(last).stride() == y.stride()
    assert_close(torch.vmap(module)(last[None])[0], y)
    assert y.is_contiguous(memory_format=layout)
    assert dx.is_contiguous(memory_format=layout)
    assert_close((y, dx), (module(x), torch.autograd.grad(plain := module(x), x, plain)[0]))
    assert module(last).relu_().min() >= 0


@every_case
def test_meta_and_empty_tensors(name, torch_device):
    module, inputs = make(name, torch_device)
    assert first(module(*(tensor.to("meta") for tensor in inputs))).shape == first(module(*inputs)).shape
    empty = [tensor[:, :0] if name == "top of axis" else tensor[:0] for tensor in inputs]
    assert with_gradient(module, empty)[1].shape == empty[0].shape


@pytest.mark.parametrize(("size", "mode"), [(1, "reflect"), (3, "reflect"), (4, "replicate"), (5, "constant")])
def test_blur_pool_is_a_binomial_convolution(size, mode, torch_device):
    x, taps = torch.rand(2, 3, 9, 8, dtype=torch.float64), torch.tensor((np.poly1d([0.5, 0.5]) ** (size - 1)).coeffs)
    padded = functional.pad(x, [(size - 1) // 2, size // 2] * 2, mode)
    expected = functional.conv2d(padded, taps.outer(taps).double().expand(3, 1, -1, -1), stride=2, groups=3)
    assert_close(nn.BlurPool(3, size, pad_mode=mode)(x.to(torch_device)).cpu(), expected)


@pytest.mark.parametrize(("padding", "pads"), [(None, [1, 2] * 3), (2, [2] * 6), ((0, 1, (2, 1)), [2, 1, 1, 1, 0, 0])])
def test_blur_pool_takes_a_volume(padding, pads, torch_device):
    x, taps = torch.rand(2, 1, 7, 9, 8, dtype=torch.float64), torch.tensor([1, 3, 3, 1]).double() / 8
    weights = torch.einsum("i,j,k", taps, taps, taps)[None, None]
    expected = functional.conv3d(functional.pad(x, pads, "reflect"), weights, stride=2)
    assert_close(nn.BlurPool(filt_size=4, padding=padding)(x.to(torch_device)).cpu(), expected)


def test_blur_pool_reflects_again_on_a_tiny_map(torch_device):
    assert nn.BlurPool(filt_size=4)(torch.arange(4.0, device=torch_device).view(1, 1, 2, 2)).item() == 1.5


def test_blur_pool_loads_only_its_own_filter():
    model, taps = torch.nn.Sequential(nn.BlurPool(channels=8, device=None, dtype=None)), torch.tensor([0.25, 0.5, 0.25])
    filt = taps.outer(taps).expand(8, 1, 3, 3)
    for checkpoint in ({}, {"0.filt": filt}, {"0.filt": filt[:1].bfloat16()}):
        kept = dict(checkpoint)
        assert not any(model.load_state_dict(checkpoint))
        assert checkpoint == kept
    for wrong in (filt[:4], 2 * filt, torch.ones(8, 1, 5, 5), taps):
        with pytest.raises(RuntimeError, match=r"0.filt, of shape .* is not the filter of BlurPool\(channels=8"):
            model.load_state_dict({"0.filt": wrong})


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "BlurPool: pad_mode is 'circular'", partial(nn.BlurPool, pad_mode="circular")),
        (ValueError, "BlurPool: filt_size is 100000", partial(nn.BlurPool, filt_size=10**5)),
        (TypeError, "BlurPool: channels is 2.5", partial(nn.BlurPool, 2.5)),
        (ValueError, r"BlurPool: x has shape \(4, 4\)", partial(nn.BlurPool(), torch.ones(4, 4))),
        (TypeError, "Argsort: x has type complex64", partial(nn.Argsort(), torch.ones(3) * 1j)),
        (ValueError, "BlurPool: padding is -1", partial(nn.BlurPool, padding=-1)),
        (ValueError, r"Argsort: x has shape \(\)", partial(torch.vmap(nn.Argsort()), torch.ones(3))),
        (AttributeError, "stride cannot be changed", partial(setattr, nn.BlurPool(), "stride", 1)),
        (
            ValueError,
            r"Aggregate: weights requires a gradient.*detach\(\)",
            partial(nn.Aggregate(1), torch.ones(1, 1, 2, 2), torch.ones(1, 1, requires_grad=True)),
        ),
    ],
)
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("version", "count"), [("0.1.0", 11), ("0.2.0", 3), ("0.3.0", 1)])
def test_stored_modules_open(version, count):
    """Never regenerate the files: add new ones."""
    stored = Path(__file__).with_name("stored")
    modules = torch.load(stored / f"modules-{version}.pt", weights_only=False)
    assert len(modules) == count
    second_inputs = {nn.RadialMask: [torch.rand(2, 3, 2)], nn.Warp: [torch.rand(2, 2, 5, 6)]}
    for module in modules.values():
        fresh = eval(repr(module), vars(nn) | {"inf": np.inf})
        inputs = [torch.rand(2, 3, 5, 6), *second_inputs.get(type(module), [])]
        assert vars(module).keys() == vars(fresh).keys()
        assert all(vars(module)[name] == value for name, value in vars(fresh).items() if "settings" not in name)
        assert_close(module(*inputs), fresh(*inputs))


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0", "0.3.0"])
def test_operators_keep_their_arguments(version):
    for schema in (Path(__file__).with_name("stored") / f"schemas-{version}.txt").read_text().splitlines():
        assert str(getattr(torch.ops.pycudaops, schema.split("(")[0].split("::")[1]).default._schema) == schema
