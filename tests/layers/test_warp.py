import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pycudaops import Warp
from pycudaops.interop import torch as nn


def grid_sample(x, flow, padding_mode):
    rows, columns = x.shape[2:]
    y, across = (torch.arange(side, dtype=torch.float64, device=x.device) for side in (rows, columns))
    points = torch.stack([(flow[:, 0] + across) / (columns - 1), (flow[:, 1] + y[:, None]) / (rows - 1)], dim=-1)
    mode = "border" if padding_mode == "replicate" else padding_mode
    return torch.nn.functional.grid_sample(x, 2 * points - 1, padding_mode=mode, align_corners=True)


def arrays(channels=3, device="cpu"):
    torch.manual_seed(0)
    x, dy = torch.randn(2, 2, channels, 9, 14, dtype=torch.float64)
    return x.to(device).requires_grad_(), (4 * torch.randn(2, 2, 9, 14)).to(device).requires_grad_(), dy.to(device)


@pytest.mark.parametrize("padding_mode", ["zeros", "replicate"])
@pytest.mark.parametrize(("layout", "channels"), [("NCHW", 3), ("NHWC", 10)])
def test_both_passes_equal_grid_sample(side, padding_mode, layout, channels):
    x, flow, dy = arrays(channels)
    expected = [y := grid_sample(x, flow, padding_mode), *torch.autograd.grad(y, (x, flow), dy)]
    layer, axes = Warp(padding_mode=padding_mode, layout=layout), ["NCHW".index(axis) for axis in layout]
    x, flow, dy = (side.upload(tensor.detach().permute(axes).contiguous().numpy()) for tensor in (x, flow, dy))
    for found, wanted in zip([layer.fprop(x, flow), *layer.bprop(dy)], expected, strict=True):
        assert_close(torch.tensor(side.download(found)), wanted.detach().permute(axes))


def test_flow_that_is_missing_or_huge_finds_only_padding(side):
    x = np.arange(1, 7, dtype=np.float32).reshape(1, 1, 2, 3)
    flow = np.float32([[np.nan, np.inf, -np.inf, 3e9, -1e30, 0], [0] * 6]).reshape(1, 2, 2, 3)
    for mode, expected in (("zeros", [0, 0, 0, 0, 0, 6]), ("replicate", [1, 3, 1, 6, 4, 6])):
        found = Warp(padding_mode=mode).fprop(side.upload(x), side.upload(flow))
        assert side.download(found).ravel().tolist() == expected


@pytest.mark.slow
def test_the_module_has_first_derivatives_of_both_inputs(torch_device):
    (x, flow, dy), module = arrays(device=torch_device), nn.Warp(padding_mode="replicate")
    results = module(x, flow), grid_sample(x, flow, "replicate")
    assert_close(*((y, torch.autograd.grad(y, (x, flow), dy)) for y in results))
    torch.library.opcheck(torch.ops.pycudaops.warp, (x, flow, module._settings))
