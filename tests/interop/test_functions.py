"""The functions that stand in for PyTorch's and torchvision's."""

import importlib.util
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from pycudaops.interop import torch as ours
from tests.interop.test_torch import Calls

pytestmark = pytest.mark.usefixtures("as_if_on_a_card")
same = partial(assert_close, rtol=0, atol=0, equal_nan=True)


@cache
def op_info(name, variant=""):
    from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if (info.name, info.variant_test_name) == (name, variant))


def samples(info, device):
    for dtype in sorted(info.supported_dtypes(device), key=str):
        yield from info.sample_inputs(device, dtype)


def uses_our_operator(call):
    with Calls() as calls:
        call()
    return any(operator.namespace == "pycudaops" for operator, _ in calls.seen)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sort", "argsort", "topk"])
def test_pytorchs_own_samples_of_sorting(name, torch_device):
    for sample in samples(op_info(name), torch_device):
        x, call = sample.input, partial(getattr(ours, name), sample.input, *sample.args, **sample.kwargs)
        assert uses_our_operator(call) == (x.ndim > 0), sample
        found, expected = call(), getattr(torch, name)(x, *sample.args, **sample.kwargs)
        assert type(found) is type(expected)
        if name == "topk":  # PyTorch leaves the order of ties open, and with `sorted=False` all of it.
            dim = (*sample.args, -1)[1]
            same(found.values.sort(dim).values, expected.values.sort(dim).values)
            same(x.gather(dim, found.indices), found.values)
        else:
            dim, descending = (*sample.args, -1)[0], (*sample.args, False, False)[1]
            keywords = {"dim": dim, "descending": descending, **sample.kwargs, "stable": True}
            same(found, getattr(torch, name)(x, **keywords))


def convolved(x, kernel_size, sigma):
    """A Gaussian blur of 4-D images, as torchvision documents it."""
    across, down = (
        torch.exp(-0.5 * ((torch.arange(size, dtype=x.dtype, device=x.device) - size // 2) / spread) ** 2)
        for size, spread in zip(kernel_size, sigma, strict=True)
    )
    weights = (down.outer(across) / down.sum() / across.sum()).expand(x.shape[1], 1, -1, -1)
    padded = functional.pad(x, [kernel_size[0] // 2] * 2 + [kernel_size[1] // 2] * 2, "reflect")
    return functional.conv2d(padded, weights, groups=x.shape[1])


@pytest.mark.parametrize(
    ("arguments", "meaning"),
    [((5,), ((5, 5), (1.1, 1.1))), (([23, 3], [4.0, 0.7]), ((23, 3), (4, 0.7))), (((1, 7), [2]), ((1, 7), (2, 2)))],
)
def test_gaussian_blur(arguments, meaning, torch_device):
    x = torch.rand(4, 3, 9, 14, dtype=torch.float64, device=torch_device)
    expected = convolved(x, *meaning)
    last = partial(torch.Tensor.contiguous, memory_format=torch.channels_last)
    for view in (
        torch.clone,
        last,
        lambda t: t[0],
        lambda t: t[0, 0],
        lambda t: t.unflatten(0, (2, 2)),
        lambda t: t[:0],
    ):
        assert_close(ours.gaussian_blur(view(x), *arguments), view(expected))


@pytest.mark.parametrize("window", [(3, 5), (23, 1), (131, 3)], ids=["fast", "wide", "general"])
@pytest.mark.slow
def test_one_plan_serves_every_sigma(window, card):
    x, dy = torch.rand(2, 1, 2, 9, 70, device=card.device).unbind()
    for sigma in ((1.0, 2.0), (0.3, 2.0), (0.3, 2.0), (9.0, 0.5), (1.0, 2.0)):
        results = ours.gaussian_blur(x.requires_grad_(), window, sigma), convolved(x.double(), window, sigma).float()
        assert_close(*((y, torch.autograd.grad(y, x, dy)) for y in results))
    assert len(card.replayed) >= 4


FUNCTIONS = {
    "sort": (lambda module, x: module.sort(x, 1, descending=True).values, torch),
    "argsort": (lambda module, x: x.gather(0, module.argsort(x, dim=0)), torch),
    "topk": (lambda module, x: module.topk(x, x.shape[-1] // 2, largest=False).values, torch),
    "topk of a view": (lambda module, x: module.topk(x.permute(3, 0, 1, 2), 2, 0).values, torch),
    "interpolate": (lambda module, x: module.interpolate(x, scale_factor=(2, 1.5), mode="nearest-exact"), functional),
    "size": (lambda module, x: module.interpolate(x, size=(x.shape[2] + 1, 9)), functional),
    "bilinear": (lambda module, x: module.interpolate(x, (2, x.shape[3] + 3), mode="bilinear"), functional),
    "volume": (lambda module, x: module.interpolate(x[None], scale_factor=1.5, mode="trilinear"), functional),
    "blur": (
        lambda module, x: module.gaussian_blur(x, (3, 5), (0.9, 1.2)),
        type("Vision", (), {"gaussian_blur": convolved}),
    ),
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def make(name, device, dtype=torch.float64):
    torch.manual_seed(0)
    call, original = FUNCTIONS[name]
    return (
        partial(call, ours),
        partial(call, original),
        torch.randn(2, 3, 3, 4, dtype=dtype).to(device).requires_grad_(),
    )


@pytest.mark.slow
@every_function
def test_derivatives_of_two_orders_in_both_modes(name, torch_device):
    function, _, x = make(name, torch_device)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: function(x) ** 2, x, check_fwd_over_rev=True, fast_mode=True)


@every_function
def test_vmap_and_autocast(name, torch_device):
    function, original, x = make(name, torch_device)
    batch = torch.stack([x, -x, x**2], dim=-1)
    assert_close(torch.vmap(function, -1)(batch), torch.stack([original(each) for each in batch.unbind(-1)]))
    gradient = torch.func.grad(lambda x: function(x).sin().sum())
    assert_close(torch.vmap(gradient, -1)(batch)[1], gradient(-x))
    for dtype in (torch.float32, torch.bfloat16):
        with torch.autocast(torch_device, torch.bfloat16):
            assert function(x.to(dtype)).dtype == original(x.to(dtype)).dtype


@pytest.mark.slow
def test_all_compile_as_one_graph(torch_device):
    functions = [make(name, torch_device)[0] for name in FUNCTIONS]

    def run(x):
        return [function(x) for function in functions]

    def results_and_gradient(function, x):
        return (results := function(x)), torch.autograd.grad(sum(result.sin().sum() for result in results), x)

    for options in ({"dynamic": True, "backend": "aot_eager"}, {}):
        compiled = torch.compile(run, fullgraph=True, **options)
        for shape in ((2, 3, 5, 6), (4, 3, 7, 8))[: 1 + bool(options)]:
            x = torch.randn(shape, device=torch_device, requires_grad=True)
            assert_close(results_and_gradient(compiled, x), results_and_gradient(run, x))


@every_function
def test_repeated_calls_and_cuda_graphs(name, cuda):
    function, original, x = make(name, cuda, torch.float32)
    gradients = [torch.autograd.grad(function(x).square().sum(), x) for _ in range(6)]
    same(gradients[-1], gradients[0])
    x = x.detach()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(x)
    x.normal_()
    graph.replay()
    assert_close(y, original(x.double()).float())


def test_ever_new_row_counts_and_ones_that_come_again(card):
    rows = torch.randn(200, 37, device=card.device)
    for count in [*range(1, 30), *[27] * 30]:
        x = rows[count : 2 * count].requires_grad_(count % 3 == 0)
        same(found := ours.topk(x, 3), expected := torch.topk(x, 3))
        if x.requires_grad:
            same(*(torch.autograd.grad(each.values.square().sum(), x) for each in (found, expected)))
    assert card.replayed.count((27, 3)) == 2 * 30


def test_a_new_row_count_in_a_cuda_graph(cuda):
    rows = torch.randn(200, 37, device=cuda)
    ours.topk(rows, 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = ours.topk(rows[:100], 3)
    rows.normal_()
    graph.replay()
    same(found, torch.topk(rows[:100], 3))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.sort(x, 4),
        lambda m, x: m.sort(x, 1.0),
        lambda m, x: m.sort(x.tolist()),
        lambda m, x: m.sort(x * 1j),
        lambda m, x: m.argsort(x, descending="yes"),
        lambda m, x: m.topk(x, 5),
        lambda m, x: m.topk(x, -1),
        lambda m, x: m.topk(x, 1.0),
        lambda m, x: m.topk(x, 1, -5),
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(call):
    x = torch.rand(1, 2, 3, 4)
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        call(torch, x)
    with pytest.raises(theirs.type):
        call(ours, x)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "kernel_size is 4", (4,)),
        (TypeError, "kernel_size is 3.0", (3.0,)),
        (ValueError, "sigma is 0", (3, 0)),
        (TypeError, "sigma is 'a'", (3, "a")),
        (RuntimeError, "less than twice the image's width and height", (7,)),
    ],
)
def test_bad_blurs(error, message, arguments):
    with pytest.raises(error, match=message):
        ours.gaussian_blur(torch.rand(2, 3, 4), *arguments)


def test_other_images_are_blurred_by_torchvision():
    pixels = torch.randint(256, (3, 9, 8), dtype=torch.uint8)
    if not importlib.util.find_spec("torchvision"):
        with pytest.raises(TypeError, match="must be a floating tensor"):
            ours.gaussian_blur(pixels, 3)
        return
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional as theirs

    for image in (pixels, tv_tensors.Image(pixels.float()), theirs.to_pil_image(pixels)):
        found, expected = (module.gaussian_blur(inpt=image, kernel_size=[3, 5]) for module in (ours, theirs))
        assert type(found) is type(expected)
        np.testing.assert_array_equal(found, expected)


def test_sigma_gets_its_gradient(torch_device):
    x = torch.rand(2, 3, 9, 8, dtype=torch.float64, device=torch_device)
    sigmas = torch.tensor([0.8, 1.7], dtype=torch.float64, device=torch_device, requires_grad=True)
    results = ours.gaussian_blur(x, [5, 3], list(sigmas)), convolved(x, (5, 3), sigmas)
    assert_close(*((y, torch.autograd.grad(y.square().sum(), sigmas)) for y in results))


class Tagged(torch.Tensor):
    pass


@every_function
def test_a_subclass_gets_what_the_original_gives(name):
    function, original, x = make(name, "cpu")
    found, expected = (each(x.as_subclass(Tagged)) for each in (function, original))
    assert type(found) is Tagged
    assert_close(found, expected)


def test_numpy_names_and_integers_keep_ties_stable(torch_device):
    x = torch.arange(600.0, device=torch_device).remainder(3).view(2, 300)
    expected = torch.sort(x, stable=True, descending=True).indices
    for k in (np.int64(50), np.uint8(50), torch.tensor(50)):
        same(ours.topk(x, k, np.int32(1)).indices, expected[:, :50])
    same(ours.topk(x=x.T, k=50, axis=0).indices.T, expected[:, :50])
    same(ours.sort(x, axis=1, descending=True).indices, expected)
    same(ours.argsort(x.as_subclass(Tagged), axis=np.int64(-1), descending=True), expected)
    with pytest.raises(TypeError):
        ours.sort(x, dim=0, axis=1)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(module, x, strict):
    free = [{2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}]
    return torch.export.export(module, (x,), dynamic_shapes=free, strict=strict).module()


RECORDERS = {
    "trace": torch.jit.trace,
    "export": partial(exported, strict=False),
    "strict export": partial(exported, strict=True),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recorder", RECORDERS)
@every_function
def test_no_size_becomes_a_constant_of_a_recorded_program(name, recorder):
    function, original, _ = make(name, "cpu")
    program = RECORDERS[recorder](Calling(function), torch.randn(2, 3, 8, 8))
    for x in (torch.randn(2, 3, 12, 14), torch.randn(2, 3, 90, 70)):
        assert_close(program(x), original(x))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_compiles_them_to_pytorchs_own():
    def program(x):
        y = ours.interpolate(x, scale_factor=2.0)
        return ours.sort(y)[0], ours.topk(y, 2)[0], y.gather(-1, ours.argsort(y))

    x = torch.randn(1, 2, 3, 4)
    same(torch.jit.script(program)(x), program(x))


def test_out_is_filled():
    out = torch.empty(0), torch.empty(0, dtype=torch.int64)
    ours.topk(torch.tensor([1.0, 3, 2]), 2, out=out)
    assert [each.tolist() for each in out] == [[3, 2], [1, 2]]
