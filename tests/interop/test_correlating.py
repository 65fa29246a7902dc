"""The stand-ins for the correlation and splatting extensions, against oracles in plain PyTorch."""

import copy
import importlib
import pickle
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from pycudaops.interop import torch as ours
from pycudaops.layers.warp.scatter import Scatter
from pycudaops.testing.checks.compare import TOLERANCES
from tests.interop import oracles
from tests.processes import ROOT


def randn(device, *shape, dtype=torch.float64, scale=1):
    generator = torch.Generator().manual_seed(sum(shape) + int(scale))
    return (scale * torch.randn(*shape, generator=generator, dtype=torch.float64)).to(device, dtype)


def with_gradients(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    dy = randn(y.device, *y.shape, dtype=torch.bfloat16, scale=1.5)
    return y, torch.autograd.grad(y, leaves, dy.to(y.dtype), materialize_grads=True)


def assert_agree(function, oracle, *inputs, **tolerances):
    """The oracle runs in float64."""
    found, expected = with_gradients(function, *inputs), with_gradients(oracle, *(x.double() for x in inputs))
    assert_close(found, expected, check_dtype=False, **tolerances)


def points(device, count, rows, columns, dtype=torch.float64):
    grid = torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy")).to(device)
    return (grid + randn(device, count, 2, rows, columns, scale=2)).to(dtype)


@pytest.fixture(params=["numpy", "kernels"])
def place(request):
    return "cpu" if request.param == "numpy" else request.getfixturevalue("card").device


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"patch_size": 5, "dilation_patch": 2},
        {"patch_size": (2, 3), "stride": (1, 2)},
        {"patch_size": (3, 4), "kernel_size": (3, 2), "stride": 2, "padding": (1, 2), "dilation": (1, 2)},
        {"patch_size": 3, "padding": 1, "stride": 2},
    ],
    ids=str,
)
def test_the_sampler(arguments, place):
    oracle, maps = partial(oracles.spatial_correlation_sample, **arguments), randn(place, 2, 2, 3, 6, 7)
    assert_agree(sampler := ours.SpatialCorrelationSampler(**arguments), oracle, *maps)
    assert pickle.loads(pickle.dumps(sampler))(*maps).is_contiguous()


def test_flownet2s_modules():
    a, b = randn("cpu", 2, 1, 3, 6, 7)
    theirs = partial(oracles.flownet2_correlation, pad_size=4, max_displacement=4, stride1=2, stride2=2)
    assert_agree(ours.Correlation(2, dilation=2, stride=2), theirs, a, b)
    assert_agree(ours.Warp(padding_mode="replicate"), oracles.resample2d, a, b[:, :2])


def corr_block(a, b, coords, **arguments):
    return ours.CorrBlock(a, b, **arguments)(coords)


@pytest.mark.parametrize("sides", [(9, 13), (1, 5)])
def test_corr_block_and_the_lookups_module(sides, place):
    inputs = *randn(place, 2, 2, 5, *sides), points(place, 2, *sides)
    inputs[2][0, 0, 0, :3] = torch.tensor([float("nan"), float("inf"), -1e30])
    oracle = partial(oracles.raft_corr_block, radius=2)
    assert_agree(partial(corr_block, radius=2), oracle, *inputs)
    assert_agree(ours.CorrelationLookup(2), oracle, *(x.to(memory_format=torch.channels_last) for x in inputs))


def test_corr_block_does_not_round_its_result_under_autocast(card):
    (a, b), coords = randn(card.device, 2, 1, 24, 5, 6).bfloat16().float(), points(card.device, 1, 5, 6, torch.float32)
    with torch.autocast(card.device, torch.bfloat16):
        found = corr_block(a, b, coords, num_levels=1, radius=1)
    assert_close(found, oracles.raft_corr_block(a, b, coords, 1, 1), rtol=1e-5, atol=1e-5)


def test_maps_may_differ_in_type_only_under_autocast():
    """In PWC-Net one map comes from a convolution, and the other from `grid_sample`, which gives float32."""
    a, b = randn("cpu", 2, 1, 3, 5, 6).bfloat16()
    for function in (ours.Correlation(1), partial(ours.spatial_correlation_sample, patch_size=3)):
        with torch.autocast("cpu"):
            assert_close(function(a, b.float()), function(a.float(), b.float()))
        with pytest.raises(TypeError, match="b has type float32, but must be bfloat16"):
            function(a, b.float())


@pytest.mark.parametrize("scales", [(1, 1), (1e15, 1e-15), (1e-20, 1e20)])
@pytest.mark.slow
def test_float32_is_as_exact_on_tensor_cores(scales, card):
    """Terms of one sign show any bias in the sums, and the scales would show a detour through float16."""
    a, b = (x.abs() * scale for x, scale in zip(randn(card.device, 2, 1, 512, 4, 6).float(), scales, strict=True))
    coords = points(card.device, 1, 4, 6, torch.float32)
    for function in (ours.Correlation(1), lambda a, b: ours.CorrelationLookup(1, 2)(a, b, coords)):
        (y, gradients), (exact, exact_gradients) = (
            with_gradients(function, a.to(t), b.to(t)) for t in (a.dtype, float)
        )
        for found, expected in zip((y, *gradients), (exact, *exact_gradients), strict=True):
            assert (found - expected).abs().max() < 2e-6 * expected.abs().max()


@pytest.mark.parametrize("mode", ["sum", "avg", "linear", "soft", "soft-addeps", "linear-zeroeps", "soft-clipeps"])
def test_softsplat(mode, place):
    x, flow, metric = randn(place, 2, 3, 6, 9), randn(place, 2, 2, 6, 9, scale=2), randn(place, 2, 1, 6, 9).abs()
    flow[0, 0, 0, 0] = float("nan")
    assert_agree(*(partial(module.softsplat, strMode=mode) for module in (ours, oracles)), x, flow, metric)


def test_softsplat_does_not_overflow_in_float16(card):
    x, flow = randn(card.device, 1, 3, 6, 9, dtype=torch.half), randn(card.device, 1, 2, 6, 9, dtype=torch.half)
    metric, tolerance = 20 + flow[:, :1], TOLERANCES["float16"]
    expected = oracles.softsplat(x.double(), flow.double(), metric.double(), "soft")
    assert_close(ours.softsplat(x, flow, metric, "soft"), expected.half(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ours.softsplat(x, x, x, "max"), ValueError, "softsplat: strMode is 'max'"),
        (lambda x: ours.softsplat(x, x, None, "soft"), TypeError, "softsplat: tenMetric is None"),
        (lambda x: ours.CorrBlock(x, x[..., 1:]), ValueError, "CorrBlock: b has shape"),
        (lambda x: ours.CorrBlock(x, x)(x.permute(0, 2, 3, 1)), ValueError, "CorrBlock: coords has shape"),
        (lambda x: ours.CorrBlock(x, x, num_levels=0), ValueError, "CorrBlock: num_levels is 0"),
        (lambda x: ours.spatial_correlation_sample(x, x, patch_size=0), ValueError, "patch_size is 0"),
        (lambda x: ours.spatial_correlation_sample(x, x, kernel_size=9), ValueError, "kernel_size is 9"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(1, 2, 4, 5))


def test_a_radius_that_shared_memory_cannot_hold(card):
    x = torch.ones(1, 2, 4, 5, device=card.device)
    with pytest.raises(ValueError, match="radius is 40, but this card's shared memory holds at most"):
        ours.CorrelationLookup(40)(x, x, x)


@contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("module", [ours.Warp, ours.Splat])
def test_modules_follow_pytorchs_switch_even_when_warm(module, card, monkeypatch):
    x, flow = (randn(card.device, 1, channels, 7, 17, dtype=torch.float32) for channels in (3, 2))
    planned, plan = [], Scatter._in_order
    monkeypatch.setattr(Scatter, "_in_order", lambda *arguments: planned.append(plan(*arguments)))
    module._binding.forget()
    usual = [with_gradients(module(), x, flow) for _ in range(3)][-1]
    assert not planned
    with deterministic_algorithms():
        first, second = (with_gradients(module(), x, flow) for _ in range(2))
    assert len(planned) == 1
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, usual)


def test_ordered_sums_keep_any_range_and_pass_on_infinities(card):
    x, flow = randn(card.device, 1, 2, 8, 20).float().abs(), randn(card.device, 1, 2, 8, 20).float() / 2
    x[..., :10] *= 5e8
    x[..., 10:] *= 5e-5
    x[0, 0, 4, 4], x[0, 1, 4, 15] = float("inf"), float("nan")
    expected = oracles.splat(x.double(), flow.double()).float()
    assert_close(ours.Splat(deterministic=True)(x, flow), expected, rtol=1e-5, atol=0, equal_nan=True)

    (a, b), coords = randn(card.device, 2, 1, 3, 8, 20).float(), points(card.device, 1, 8, 20, torch.float32)
    dy = torch.ones(1, 9, 8, 20, device=card.device)
    dy[0, 4, 4, 4] = float("inf")
    results = ours.CorrelationLookup(1, 1)(a, b.requires_grad_(), coords)
    (db,) = torch.autograd.grad(results, b, dy)
    assert 4 <= (~db.isfinite()).sum() / 3 <= 16
    assert db.isinf().any()


CORRELATION = ours.Correlation(1)


def network(a, b, coords):
    block = ours.CorrBlock(a, b, num_levels=2, radius=1)
    looked_up = block(coords) + block(coords + 1)
    costs = ours.spatial_correlation_sample(a, b, patch_size=3).flatten(1, 2)
    costs = costs + CORRELATION(a, b)
    return torch.cat([looked_up, costs, ours.softsplat(a, coords / 4, b[:, :1], "soft")], 1)


@pytest.mark.slow
def test_all_compile_as_one_graph_for_any_size(torch_device):
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    for sides in ((6, 7), (9, 8)):
        assert_agree(compiled, network, *randn(torch_device, 2, 2, 3, *sides), points(torch_device, 2, *sides))


def test_all_run_in_a_cuda_graph(cuda):
    inputs = [*randn(cuda, 2, 2, 3, 9, 8), points(cuda, 2, 9, 8)]
    graphed = torch.cuda.make_graphed_callables(network, tuple(x.clone().requires_grad_() for x in inputs))
    assert_agree(graphed, network, *(x * 0.9 for x in inputs))


@pytest.mark.slow
def test_the_operators_keep_pytorchs_rules(torch_device):
    a, b, coords = (
        x.requires_grad_() for x in (*randn(torch_device, 2, 1, 3, 4, 5).clone(), points(torch_device, 1, 4, 5))
    )
    for module, inputs in (
        (ours.Correlation(1), (a, b)),
        (ours.CorrelationLookup(1, 2), (a, b, coords)),
        (ours.Splat(), (a, coords / 3, b[:, :1].exp())),
        (ours.Splat(), (a, coords / 3, None)),
    ):
        leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]
        torch.library.opcheck(module._binding.forward.overload, (*leaves, module._settings))


def test_convert_replaces_the_samplers_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/stub")
    original = importlib.import_module("spatial_correlation_sampler").SpatialCorrelationSampler(patch_size=3, stride=2)
    converted = pickle.loads(pickle.dumps(ours.convert(copy.deepcopy(original))))
    assert type(converted) is not type(original)
    assert_agree(converted, original, *randn("cpu", 2, 1, 3, 5, 6))


@pytest.mark.parametrize("way", ["eager", "autocast", "compiled"])
@pytest.mark.slow
def test_a_converted_raft_gives_the_originals_flow_and_gradients(way, card, monkeypatch):
    flow_models = pytest.importorskip("torchvision.models.optical_flow")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    original = (flow_models.raft_large if card.device == "cuda" else flow_models.raft_small)().to(card.device).eval()
    converted, images = ours.convert(copy.deepcopy(original)), torch.rand(2, 1, 3, 128, 136, device=card.device)

    def flow_and_gradients(model, is_cast):
        with torch.autocast(card.device, enabled=is_cast):
            flow = model(*images, num_flow_updates=2)[-1].float()
        gradients = torch.autograd.grad(flow.square().sum(), list(model.parameters()))
        return flow.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    expected = flow_and_gradients(original, is_cast=False)
    model = torch.compile(converted, backend="aot_eager", fullgraph=True) if way == "compiled" else converted
    found = flow_and_gradients(model, way == "autocast")
    # Under autocast, what counts as rounding is what autocast does to the original.
    rounded = flow_and_gradients(original, is_cast=True) if way == "autocast" else expected
    for mine, exact, theirs in zip(found, expected, rounded, strict=True):
        assert (mine - exact).norm() <= 1e-3 * exact.norm() + 2 * (theirs - exact).norm()
    assert converted.corr_block.corr_pyramid == []
    assert pickle.loads(pickle.dumps(converted.corr_block))._replacement is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.slow
def test_a_converted_raft_scripts_to_the_original():
    model = pytest.importorskip("torchvision.models.optical_flow").raft_small().eval()
    images = torch.rand(2, 1, 3, 128, 128)
    expected = model(*images, num_flow_updates=1)
    assert_close(torch.jit.script(ours.convert(model))(*images, num_flow_updates=1), expected)
