"""`convert`. Where timm or antialiased-cnns is not installed, a module with the same attributes stands in."""

import copy
import importlib
import importlib.util
import pickle
from math import comb
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pycudaops.interop.torch import BlurPool, conversion, convert


class StandIn(nn.Module):
    def __init__(self, channels, filt_size, stride, saves_filter):
        super().__init__()
        self.channels, self.filt_size, self.stride = channels, filt_size, stride
        taps = torch.tensor([comb(filt_size - 1, i) / 2 ** (filt_size - 1) for i in range(filt_size)])
        self.register_buffer("filt", taps.outer(taps).repeat(channels or 1, 1, 1, 1), persistent=saves_filter)

    def forward(self, x):
        padded = self.pad(x) if hasattr(self, "pad") else functional.pad(x, self.padding, self.pad_mode)
        return functional.conv2d(padded, self.filt.expand(x.shape[1], -1, -1, -1), None, self.stride, groups=x.shape[1])


def timm_blur(channels, filt_size=3, stride=2, pad_mode="reflect"):
    if importlib.util.find_spec("timm"):
        return importlib.import_module("timm.layers").BlurPool2d(channels, filt_size, stride, pad_mode)
    module = type("BlurPool2d", (StandIn,), {"__module__": "timm.layers"})(channels, filt_size, stride, False)
    module.pad_mode, module.padding = pad_mode, [(filt_size + stride - 2) // 2] * 4
    return module


def antialiased_blur(channels, filt_size=4, stride=2, pad_off=0):
    if importlib.util.find_spec("antialiased_cnns"):
        return importlib.import_module("antialiased_cnns").BlurPool(channels, "repl", filt_size, stride, pad_off)
    module = type("BlurPool", (StandIn,), {"__module__": "antialiased_cnns"})(channels, filt_size, stride, True)
    module.pad = nn.ReplicationPad2d([(filt_size - 1) // 2 + pad_off, filt_size // 2 + pad_off] * 2)
    return module


ORIGINALS = {
    "timm": lambda: timm_blur(4),
    "timm, even": lambda: timm_blur(None, 4, 2, "constant"),
    "timm, large stride": lambda: timm_blur(4, 3, 8, "replicate"),
    "antialiased": lambda: antialiased_blur(4),
    "antialiased, offset": lambda: antialiased_blur(4, 5, 3, pad_off=1),
    "upsample": lambda: nn.Upsample(scale_factor=3),
    "upsample, exact": lambda: nn.Upsample((30, 31), mode="nearest-exact"),
    "nearest 2d": lambda: nn.UpsamplingNearest2d(scale_factor=(1.7, 2)),
}


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(conversion, "_LEAST_UPSAMPLED", 0)
        monkeypatch.setattr(conversion, "_LEAST_BLURRED", 0)
        monkeypatch.setattr(conversion, "_LEAST_BLURRED_COMPILED", 0)


def output_and_gradient(model, x):
    return (y := model(x)), torch.autograd.grad(y.sin().sum(), x)[0]


@pytest.mark.parametrize("name", ORIGINALS)
def test_results_and_checkpoints_stay_the_same(name, torch_device, size):
    original = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sequential(ORIGINALS[name]())).to(torch_device, torch.float64)
    model = copy.deepcopy(original)
    assert convert(model) is model
    assert type(model[1][0]).__module__.startswith("pycudaops")
    x = torch.randn(2, 3, 13, 14, dtype=torch.float64, device=torch_device, requires_grad=True)
    assert_close(output_and_gradient(model, x), output_and_gradient(original, x))
    assert_close(model.state_dict(), original.state_dict())
    assert not any(model.load_state_dict(original.state_dict()))
    assert not any(original.load_state_dict(model.state_dict()))
    assert_close(pickle.loads(pickle.dumps(model))(x), original(x))
    with torch.autocast(torch_device, torch.bfloat16):
        for dtype in (torch.float32, torch.bfloat16):
            given = torch.randn(2, 4, 9, 9, dtype=dtype, device=torch_device)
            assert model.float()[1](given).dtype == original.float()[1](given).dtype


@pytest.mark.parametrize("name", [name for name in ORIGINALS if name.startswith(("timm", "anti"))])
def test_blur_pool_with_the_converted_padding_is_the_original(name, torch_device):
    original = ORIGINALS[name]().to(torch_device, torch.float64)
    new = convert(original)
    plain = BlurPool(None, new.filt_size, new.stride, new.pad_mode, padding=new.padding)
    x = torch.randn(2, 4, 17, 12, dtype=torch.float64, device=torch_device, requires_grad=True)
    assert_close(output_and_gradient(plain, x), output_and_gradient(original, x))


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
    others = [changed, patched, subclass, nn.Upsample(scale_factor=2, mode="bilinear"), timm_blur(4, 3, 2, "circular")]
    others += [antialiased_blur(4, pad_off=-2), antialiased_blur(4, 1)]
    assert list(convert(nn.Sequential(*others))) == others
    with pytest.raises(TypeError, match="convert: model is a dict"):
        convert({})


@pytest.mark.slow
def test_a_converted_model_compiles(torch_device, size):
    model = convert(nn.Sequential(timm_blur(3), nn.Upsample(scale_factor=2))).to(torch_device)
    x = torch.randn(2, 3, 8, 8, device=torch_device, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(output_and_gradient(compiled, x), output_and_gradient(model, x))


def test_stored_converted_modules_open():
    """Never regenerate the file: add a new one."""
    stored = torch.load(Path(__file__).with_name("stored") / "converted-0.2.0.pt", weights_only=False)
    x = torch.randn(2, 4, 17, 18)
    assert len(stored) == 8
    for name, module in stored.items():
        assert_close(module(x), (original := ORIGINALS[name]())(x))
        assert_close(module.state_dict(), original.state_dict())
