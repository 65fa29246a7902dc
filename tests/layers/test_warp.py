import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pycudaops import Warp
from pycudaops.interop import torch as nn
from pycudaops.interop.torch.portable import PORTABLE


def grid_sample(x, flow, padding_mode, mode="bilinear"):
    rows, columns = x.shape[2:]
    y, across = (torch.arange(side, dtype=torch.float64, device=x.device) for side in (rows, columns))
    points = torch.stack([(flow[:, 0] + across) / (columns - 1), (flow[:, 1] + y[:, None]) / (rows - 1)], dim=-1)
    padding = "border" if padding_mode == "replicate" else padding_mode
    return torch.nn.functional.grid_sample(x, 2 * points - 1, mode, padding, align_corners=True)


def arrays(channels=3, device="cpu"):
    torch.manual_seed(0)
    x, dy = torch.randn(2, 2, channels, 9, 14, dtype=torch.float64)
    return x.to(device).requires_grad_(), (4 * torch.randn(2, 2, 9, 14)).to(device).requires_grad_(), dy.to(device)


@pytest.mark.parametrize("padding_mode", ["zeros", "replicate"])
@pytest.mark.parametrize(
    ("layout", "channels", "mode"), [("NCHW", 3, "bilinear"), ("NHWC", 10, "bilinear"), ("NCHW", 3, "nearest")]
)
def test_both_passes_equal_grid_sample(side, padding_mode, layout, channels, mode):
    x, flow, dy = arrays(channels)
    expected = [y := grid_sample(x, flow, padding_mode, mode), *torch.autograd.grad(y, (x, flow), dy)]
    layer, axes = Warp(mode=mode, padding_mode=padding_mode, layout=layout), ["NCHW".index(axis) for axis in layout]
    x, flow, dy = (side.upload(tensor.detach().permute(axes).contiguous().numpy()) for tensor in (x, flow, dy))
    for found, wanted in zip([layer.fprop(x, flow), *layer.bprop(dy)], expected, strict=True):
        assert_close(torch.tensor(side.download(found)), wanted.detach().permute(axes))


def test_flow_that_is_missing_or_huge_finds_only_padding(side):
    x = np.arange(1, 7, dtype=np.float32).reshape(1, 1, 2, 3)
    flow = np.float32([[np.nan, np.inf, -np.inf, 3e9, -1e30, 0], [0] * 6]).reshape(1, 2, 2, 3)
    for mode, expected in (("zeros", [0, 0, 0, 0, 0, 6]), ("replicate", [1, 3, 1, 6, 4, 6])):
        found = Warp(padding_mode=mode).fprop(side.upload(x), side.upload(flow))
        assert side.download(found).ravel().tolist() == expected


@pytest.mark.parametrize(("dtype", "shape"), [("uint8", (9, 14, 3)), ("uint16", (9, 14))])
def test_a_plain_image_is_rounded_to_its_own_type(side, dtype, shape):
    rng, layer = np.random.default_rng(0), Warp(layout="NHWC")
    image, flow = rng.integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype), rng.normal(0, 2, (9, 14, 2))
    image[:3] = np.iinfo(dtype).max
    found = side.download(layer.fprop(side.upload(image), side.upload(flow.astype(np.float32))))
    exact = layer.fprop(image.reshape(1, 9, 14, -1).astype(np.float64), flow[None]).reshape(shape)
    assert (found.dtype, found.shape, np.abs(found - exact).max() < 0.52) == (dtype, shape, True)


def test_labels_keep_every_bit_and_ties_go_to_the_even_pixel(side):
    labels = 2**62 + np.arange(6).reshape(1, 6)
    flow = np.float32([[[0.5, 0.5, -1.4, np.nan, 0.6, 0.6]], [[0, 0.4, -0.5, 0, 0, 0]]])
    found = side.download(Warp(mode="nearest").fprop(side.upload(labels), side.upload(flow)))
    assert found.tolist() == [[2**62, 2**62 + 2, 2**62 + 1, 0, 2**62 + 5, 0]]


@pytest.mark.parametrize("padding_mode", ["zeros", "replicate"])
@pytest.mark.parametrize(
    ("mode", "dtype", "shape"),
    [("bilinear", torch.uint8, (9, 14, 3)), ("nearest", torch.int64, (9, 14)), ("nearest", torch.bool, (9, 14, 2))],
)
def test_the_module_its_batches_and_its_export_take_plain_images(padding_mode, mode, dtype, shape):
    torch.manual_seed(0)
    x, flow = torch.randint(2**40, (2, *shape)).remainder(2 if dtype == torch.bool else 2**40).to(dtype), arrays()[1]
    flow, settings = flow.detach().movedim(1, -1), {"mode": mode, "padding_mode": padding_mode, "layout": "NHWC"}
    module, op = nn.Warp(**settings), Warp(**settings).op
    expected = torch.stack([module(*each) for each in zip(x, flow, strict=True)])
    assert_close(torch.vmap(module)(x, flow), expected)
    assert_close(PORTABLE[type(op)](op, x[0], flow[0]), expected[0])


@pytest.mark.slow
def test_the_module_has_first_derivatives_of_both_inputs(torch_device):
    (x, flow, dy), module = arrays(device=torch_device), nn.Warp(padding_mode="replicate")
    results = module(x, flow), grid_sample(x, flow, "replicate")
    assert_close(*((y, torch.autograd.grad(y, (x, flow), dy)) for y in results))
    torch.library.opcheck(torch.ops.pycudaops.warp, (x, flow, module._settings))
