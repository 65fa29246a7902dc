"""Exported models hold only standard operators, and give the same results in ONNX Runtime."""

import pytest
import torch
from torch.testing import assert_close

from pycudaops.interop import torch as ours

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList(
            [
                ours.GaussianPool((3, 4), (2, 1), ((2, 0), (1, 3)), sigma=1.3, mean=0.4, padding_mode="replicate"),
                ours.GaussianPool(11, 1, 9, padding_mode="reflect", layout="NHWC"),
                ours.BlurPool(3, 4, pad_mode="zeros"),
                ours.NearestUpsample((2, 3)),
                ours.Argsort(),
                ours.Argsort(2, descending=True, axis=1, index_type="int64"),
                ours.ChannelMaxPool(3, 2),
                ours.convert(torch.nn.Upsample(scale_factor=2)),
                ours.convert(torch.nn.Upsample((20, 24))),
                ours.convert(torch.nn.Upsample(scale_factor=2, mode="bilinear")),
                ours.Resize(scale=(1.5, 2), align_corners=True),
                ours.Resize((7, 11), mode="cubic", layout="NHWC"),
            ]
        )
        self.of_volumes = torch.nn.ModuleList(
            [ours.Resize(scale=2, layout="NCDHW"), ours.NearestUpsample((1, 2, 3), layout="NCDHW"), ours.BlurPool()]
        )
        self.of_signals = ours.GaussianPool(3, 2, 1, layout="NCW")
        self.warps = torch.nn.ModuleList([ours.Warp(), ours.Warp(padding_mode="replicate")])

    def forward(self, x):
        results = [part(x.movedim(1, 3) if "NHWC" in repr(part) else x) for part in self.parts]
        results += [self.parts[3](x.int()), self.parts[4](x > 0), tuple(ours.topk(x, 3, 2))]
        results += [ours.interpolate(x, scale_factor=2), ours.interpolate(x, 24), ours.gaussian_blur(x, [3, 5])]
        results += [ours.interpolate(x, scale_factor=1.5, mode="bilinear"), self.of_signals(x[:, :, 0])]
        results += [part(x[:, None]) for part in self.of_volumes]
        results += [warp(x, x[:, :2] / 3) for warp in self.warps]
        return tuple(tensor for result in results for tensor in (result if isinstance(result, tuple) else [result]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_export_with_a_free_batch_and_free_sides(dynamo, tmp_path, as_if_on_a_card):
    model, path = Everything().eval(), tmp_path / "model.onnx"
    axes = {0: "batch", 2: "rows", 3: "columns"}
    free = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(model, (torch.randn(2, 3, 9, 8),), path, input_names=["x"], dynamo=dynamo, **free)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path)
    for shape in ((1, 3, 9, 8), (5, 3, 12, 12), (2, 3, 5, 6)):
        x = torch.randn(shape).mul(2).round()  # with ties
        assert_close(tuple(map(torch.from_numpy, session.run(None, {"x": x.numpy()}))), model(x))
