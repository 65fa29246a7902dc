"""`convert`. Where timm or antialiased-cnns is not installed, a module with the same attributes stands in."""

import copy
import importlib
import importlib.util
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pycudaops.interop.torch import conversion, convert
from tests.interop.test_functions import uses_our_operator

STUBS = Path(__file__).parents[1] / "stub"
for name, path in (("timm.layers", "timm/layers.py"), ("antialiased_cnns", "antialiased_cnns.py")):
    if not importlib.util.find_spec(name.split(".")[0]):
        spec = importlib.util.spec_from_file_location(name, STUBS / path)
        sys.modules[name] = sys.modules[name.split(".")[0]] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def timm_blur(channels, filt_size=3, stride=2, pad_mode="reflect"):
    return importlib.import_module("timm.layers").BlurPool2d(channels, filt_size, stride, pad_mode)


def antialiased_blur(channels, filt_size=4, stride=2, pad_off=0):
    return importlib.import_module("antialiased_cnns").BlurPool(channels, "repl", filt_size, stride, pad_off)


ORIGINALS = {
    "timm": lambda: timm_blur(4),
    "timm, even": lambda: timm_blur(None, 4, 2, "constant"),
    "timm, large stride": lambda: timm_blur(4, 3, 8, "replicate"),
    "antialiased": lambda: antialiased_blur(4),
    "antialiased, offset": lambda: antialiased_blur(4, 5, 3, pad_off=1),
    "upsample": lambda: nn.Upsample(scale_factor=3),
    "upsample, exact": lambda: nn.Upsample((30, 31), mode="nearest-exact"),
    "nearest 2d": lambda: nn.UpsamplingNearest2d(scale_factor=(1.7, 2)),
    "bilinear 2d": lambda: nn.UpsamplingBilinear2d(scale_factor=2),
    "bicubic": lambda: nn.Upsample((7, 31), mode="bicubic"),
    "area": lambda: nn.Upsample(scale_factor=0.6, mode="area"),
}


@pytest.fixture
def device(card, monkeypatch):
    """Every tensor there is large enough for our kernels."""
    for least in [name for name in vars(conversion) if name.startswith("_LEAST_")]:
        monkeypatch.setattr(conversion, least, 0)
    return card.device


def output_and_gradient(model, x):
    return (y := model(x)), torch.autograd.grad(y.sin().sum(), x)[0]


@pytest.mark.parametrize("name", ORIGINALS)
@pytest.mark.slow
def test_results_and_checkpoints_stay_the_same(name, device):
    original = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sequential(ORIGINALS[name]())).to(device, torch.float64)
    model = copy.deepcopy(original)
    assert convert(model) is model
    x = torch.randn(2, 3, 13, 14, dtype=torch.float64, device=device, requires_grad=True)
    assert uses_our_operator(torch.no_grad()(lambda: model(x)))
    assert_close(output_and_gradient(model, x), output_and_gradient(original, x))
    assert_close(model.state_dict(), original.state_dict())
    assert not any(model.load_state_dict(original.state_dict()))
    assert not any(original.load_state_dict(model.state_dict()))
    assert_close(pickle.loads(pickle.dumps(model))(x), original(x))
    with torch.autocast(device, torch.bfloat16):
        for dtype in (torch.float32, torch.bfloat16):
            given = torch.randn(2, 4, 9, 9, dtype=dtype, device=device)
            assert model.float()[1](given).dtype == original.float()[1](given).dtype


@pytest.mark.parametrize("name", ORIGINALS)
def test_small_tensors_are_left_to_the_original(name, card):
    module, x = convert(ORIGINALS[name]()).to(card.device), torch.randn(2, 4, 9, 9, device=card.device)
    assert not uses_our_operator(lambda: module(x))
    assert_close(module(x), ORIGINALS[name]().to(card.device)(x))


def test_a_small_volume_is_ours_if_its_gradient_must_repeat(card):
    module = convert(nn.Upsample(scale_factor=2, mode="trilinear"))
    x = torch.randn(1, 2, 3, 4, 5, device=card.device, requires_grad=True)
    assert not uses_our_operator(lambda: module(x))
    torch.use_deterministic_algorithms(True)
    try:
        assert uses_our_operator(lambda: module(x).sum().backward())
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_model_that_was_built_on_meta_is_initialised_by_its_own_methods(device):
    with torch.device("meta"):
        module = convert(timm_blur(4))
    module.to_empty(device=device).filt.fill_(7)
    x = torch.randn(2, 4, 9, 9, device=device)
    original = timm_blur(4).to(device)
    assert isinstance(module, type(original))
    assert not uses_our_operator(lambda: module(x))
    module.init_non_persistent_buffers()
    assert uses_our_operator(lambda: module(x))
    assert_close(module(x), original(x))


CHANGES = {
    "the filter is written": lambda module: module.filt.mul_(1.001),
    "the filter is replaced": lambda module: setattr(module, "filt", module.filt.flip(0) + 0.1),
    "the filter is learned": lambda module: module.filt.requires_grad_(),
    "a checkpoint has another": lambda module: module.load_state_dict({"filt": 2 * module.filt}),
    "the stride": lambda module: setattr(module, "stride", 1),
    "the padding": lambda module: setattr(module, "pad", nn.ZeroPad2d(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_have_the_originals_effect(change, device):
    original, module = (
        antialiased_blur(4).to(device, torch.float64),
        convert(antialiased_blur(4)).to(device, torch.float64),
    )
    x = torch.randn(2, 4, 13, 14, dtype=torch.float64, device=device)
    assert uses_our_operator(lambda: module(inp=x))
    for each in (original, module):
        CHANGES[change](each)
    assert_close(module(x), original(x))
    assert module(x).requires_grad == original(x).requires_grad


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["timm", "antialiased", "upsample", "nearest 2d", "bilinear 2d"])
def test_scripts_and_traces_hold_pytorchs_operators_and_take_other_sizes(name, device):
    original = nn.Sequential(ORIGINALS[name]()).to(device)
    model, x, larger = convert(copy.deepcopy(original)), *(torch.randn(2, 4, n, n, device=device) for n in (8, 12))
    for program in (torch.jit.script(model), torch.jit.trace(model, x)):
        assert "pycudaops::" not in str(program.inlined_graph)
        assert_close(program(larger), original(larger))
    assert_close(torch.fx.symbolic_trace(model)(larger), original(larger))
    assert uses_our_operator(lambda: model(x))


def test_hooks_attributes_mode_and_sharing_are_kept():
    shared, seen = nn.Upsample(scale_factor=2).eval(), []
    shared.note, handle = "mine", shared.register_forward_hook(lambda *_: seen.append(1))
    model = convert(nn.Sequential(shared, shared))
    assert (model[0] is model[1], model[0].note, model[0].training) == (True, "mine", False)
    model(torch.ones(1, 1, 1, 1))
    handle.remove()
    assert (model(torch.ones(1, 1, 1, 1)).shape, seen) == ((1, 1, 4, 4), [1, 1])


def test_what_cannot_be_reproduced_is_left_alone():
    changed, patched = timm_blur(4), nn.Upsample(scale_factor=2)
    changed.filt.mul_(2)
    patched.forward = torch.neg
    subclass = type("Mine", (nn.Upsample,), {})(scale_factor=2)
    others = [changed, patched, subclass, timm_blur(4, 3, 2, "circular")]
    others += [antialiased_blur(4, pad_off=-2), antialiased_blur(4, 1)]
    classes = list(map(type, others))
    assert list(map(type, convert(nn.Sequential(*others)))) == classes
    with pytest.raises(TypeError, match="convert: model is a dict"):
        convert({})


@pytest.mark.slow
def test_a_converted_model_compiles(device):
    model = convert(nn.Sequential(timm_blur(3), nn.Upsample(scale_factor=2))).to(device)
    x = torch.randn(2, 3, 8, 8, device=device, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(output_and_gradient(compiled, x), output_and_gradient(model, x))
    model[0].filt.mul_(2)
    assert_close(model(x), compiled(x))  # The eager call sees the change, and the compiled one then follows.


@pytest.mark.slow
@pytest.mark.parametrize(("version", "count"), [("0.2.0", 8), ("0.3.0", 3)])
def test_stored_converted_modules_open(device, version, count):
    """Never regenerate the file: add a new one."""
    stored = torch.load(Path(__file__).with_name("stored") / f"converted-{version}.pt", weights_only=False)
    x = torch.randn(2, 4, 17, 18)
    assert len(stored) == count
    for name, module in stored.items():
        assert_close(module(x), (original := ORIGINALS[name]())(x))
        assert_close(module.state_dict(), original.state_dict())
        assert_close(pickle.loads(pickle.dumps(module)).to(device)(x.to(device)).cpu(), original(x))
