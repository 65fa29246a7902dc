"""`interpolate`, beside PyTorch's own."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from pycudaops.interop import torch as ours
from pycudaops.interop.torch import stand_in
from tests.interop.test_functions import op_info, same, uses_our_operator
from tests.interop.test_torch import Calls

MODES = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}
NEAREST_MODES = ["nearest", "nearest-exact"]


@pytest.fixture
def device(torch_device, as_if_on_a_card):
    """Without a GPU, CPU tensors take the route of CUDA's, and end in the NumPy definition."""
    return torch_device


def gradient_for(y):
    return torch.arange(y.numel(), device=y.device).remainder(7).sub(3).view(y.shape).to(y.dtype) / 4


def both_passes(function, x):
    if not x.is_floating_point():
        return (function(x),)
    y = function(x := x.detach().requires_grad_())
    return y, torch.autograd.grad(y, x, gradient_for(y))[0]


def through_our_operator(call, x):
    with Calls() as calls:
        results = both_passes(partial(call, ours), x)
    names = [operator.name() for operator, _ in calls.seen]
    assert [name for name in names if "pycudaops" in name] == ["pycudaops::interpolate"] * len(results)
    assert not [name for name in names if "upsample" in name or "pool" in name]
    return results


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*NEAREST_MODES, "linear", "bilinear", "bicubic", "trilinear", "area"])
def test_pytorchs_own_samples_do_not_fall_back(mode, device):
    """PyTorch rounds the partial sums of a 16-bit gradient, so those types are compared with its float32."""
    info, count = op_info("nn.functional.interpolate", mode), 0
    for dtype in sorted(info.supported_dtypes("cuda"), key=str):
        for sample in info.reference_inputs(device, dtype):

            def call(module, x, sample=sample):
                return module.interpolate(x, *sample.args, **sample.kwargs)

            found, wide = through_our_operator(call, sample.input), torch.float32 if dtype.itemsize == 2 else dtype
            expected = [each.to(dtype) for each in both_passes(partial(call, functional), sample.input.to(wide))]
            # Far along a side, PyTorch's CPU rounds positions otherwise than its CUDA kernels, which we follow.
            is_large = sample.input.shape[-1] > 100 and dtype != torch.float64
            tolerances = (
                {"atol": 5e-5 if device == "cuda" else 2e-3, "rtol": max(torch.finfo(dtype).eps, 1e-5)}
                if is_large
                else {}
            )
            assert_close(found, expected, **tolerances, msg=lambda text, sample=sample: f"{sample.summary()}\n{text}")
            count += 1
    assert count >= 4 * 6


def random_call(dice):
    rank = dice.choice([3, 4, 4, 5])
    mode = dice.choice([*NEAREST_MODES, "area", *MODES[rank], *MODES[rank]])
    sides = [dice.randint(2, 12 if rank == 5 else 60) for _ in range(rank - 2)]
    factors = [
        dice.choice([round(dice.uniform(0.6, 3), 1), dice.randint(1, 2) + dice.random() / n, 2.1 / n]) for n in sides
    ]
    scaling = {"scale_factor": factors, "recompute_scale_factor": dice.choice([None, None, True])}
    sizing = {"size": [int(side * factor) for side, factor in zip(sides, factors, strict=True)]}
    keywords = {"mode": mode, **dice.choice([scaling, scaling, sizing])}
    if mode in MODES[rank]:
        may_antialias = rank == 4 and min(factors) > 0.25  # PyTorch's CUDA kernel refuses a filter that is much wider.
        keywords |= {"align_corners": dice.random() < 0.3, "antialias": may_antialias and dice.random() < 0.5}
    return (2, dice.choice([3, 4]), *sides), keywords


@pytest.mark.slow
def test_random_calls_have_pytorchs_results_and_the_true_gradient(device):
    dice = random.Random(0)
    for _ in range(600):
        shape, keywords = random_call(dice)
        x = torch.randn(shape, dtype=torch.float64, device=device)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if dice.random() < 0.5 else x
        expected, message = functional.interpolate(x, **keywords), f"{shape} {x.stride()} {keywords}"
        if expected.shape[2:].numel() == 1:
            continue
        y, dx = through_our_operator(lambda module, x, keywords=keywords: module.interpolate(x, **keywords), x)
        assert_close((x * dx).sum(), (y * gradient_for(y)).sum(), msg=message)
        # PyTorch's CPU kernels ignore other scales than its CUDA ones do, and pick other pixels at a few.
        is_unchanged = any(a == b for a, b in zip(shape[2:], y.shape[2:], strict=True))
        if device == "cuda" or not (is_unchanged or keywords["mode"] in NEAREST_MODES):
            assert_close(y, expected, msg=message)
        if device == "cuda" and min(y.shape) > 1:
            assert y.is_contiguous() if y.ndim == 3 else y.stride() == expected.stride(), message


@pytest.mark.parametrize(
    ("shape", "dtype", "keywords"),
    [
        ((1, 2, 6, 6), torch.uint8, {"size": 9, "mode": "bilinear"}),
        ((1, 2, 6, 6), torch.float32, {"size": 1, "mode": "area"}),
        ((1, 2, 6, 6), torch.float32, {"scale_factor": torch.tensor(1.5), "recompute_scale_factor": True}),
    ],
)
def test_other_calls_are_pytorchs(shape, dtype, keywords, monkeypatch):
    x = torch.rand(shape).mul(255).to(dtype)
    assert not uses_our_operator(lambda: ours.interpolate(x.float(), 9))  # It is on the CPU.
    monkeypatch.setattr(stand_in, "is_on_a_card", lambda x: True)
    assert not uses_our_operator(lambda: ours.interpolate(x, **keywords))
    same(ours.interpolate(x, **keywords), functional.interpolate(x, **keywords))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.interpolate(x),
        lambda m, x: m.interpolate(x, 8, 2),
        lambda m, x: m.interpolate(x, (8, 8, 8)),
        lambda m, x: m.interpolate(x, 8.0),
        lambda m, x: m.interpolate(x, (8, 0), mode="bilinear"),
        lambda m, x: m.interpolate(x, 8, recompute_scale_factor=True),
        lambda m, x: m.interpolate(x, 8, align_corners=False),
        lambda m, x: m.interpolate(x, 8, mode="area", align_corners=True),
        lambda m, x: m.interpolate(x, 8, mode="bilinear", align_corners="yes"),
        lambda m, x: m.interpolate(x, 8, mode="bilinear", antialias=True, scale_factor=2),
        lambda m, x: m.interpolate(x, 8, antialias=True),
        lambda m, x: m.interpolate(x[0], 8, mode="linear", antialias=True),
        lambda m, x: m.interpolate(x, 8, mode="linear"),
        lambda m, x: m.interpolate(x, 8, mode="cubic"),
        lambda m, x: m.interpolate(x, 8, mode=["area"]),
        lambda m, x: m.interpolate(x[None], 8, mode="tricubic"),
        lambda m, x: m.interpolate(x[0, 0], 8),
        lambda m, x: m.interpolate(x, scale_factor=-2),
        lambda m, x: m.interpolate(x, scale_factor=0.1, mode="bicubic"),
        lambda m, x: m.interpolate(x, scale_factor=float("nan")),
        lambda m, x: m.interpolate(x.long(), 8),
        lambda m, x: m.interpolate(x[:, :0], 8),
        lambda m, x: m.interpolate(x[:, :, :0], 8, mode="bilinear"),
        lambda m, x: m.interpolate(x.tolist(), 8),
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(call, device):
    x = torch.rand(1, 2, 3, 4, device=device)
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        call(functional, x)
    with pytest.raises(theirs.type) as found:
        call(ours, x)
    assert str(found.value) == str(theirs.value)


@pytest.mark.parametrize("keywords", [{"mode": "bicubic", "antialias": True}, {"mode": "area"}])
def test_the_gradient_repeats_under_deterministic_algorithms(keywords, card):
    x = torch.randn(2, 3, 21, 18, device=card.device)
    torch.use_deterministic_algorithms(True)
    try:
        first, *later = (both_passes(partial(ours.interpolate, size=(30, 7), **keywords), x) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    same(later, [first] * 3)
    assert card.replayed


@pytest.mark.parametrize(
    ("kernel", "dtype", "side", "factor"),
    [("vectors", torch.float32, 9, 2.1), ("float32", torch.float32, 70, 1.01), ("float64", torch.float64, 70, 1.3)],
)
@pytest.mark.parametrize("mode", NEAREST_MODES)
def test_the_stored_operator_picks_the_pixels_of_the_kernel_that_it_names(
    kernel, dtype, side, factor, mode, torch_device
):
    x = torch.randn(1, 2, side, side, dtype=dtype)
    expected = functional.interpolate(x, scale_factor=factor, mode=mode)
    settings = *expected.shape[2:], False, False, factor, factor, mode == "nearest-exact", kernel
    y, dx = both_passes(lambda x: torch.ops.pycudaops.enlarge(x, *settings), x.to(torch_device))
    same(y.cpu(), expected)
    assert dx.shape == x.shape


def test_an_operator_refuses_a_factor_that_does_not_fit_its_sides():
    with pytest.raises(ValueError, match=r"a step of 2\.0 does not take a side of 4 to one of 50"):
        torch.ops.pycudaops.enlarge(torch.ones(1, 1, 4, 4), 50, 50, False, False, 0.5, 0.5, False, "cuda")
