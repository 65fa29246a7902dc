"""Layers pickled by a release open in every later one. Never regenerate the files: add new ones."""

import pickle
from pathlib import Path

import pytest

from pycudaops import (
    Aggregate,
    Argsort,
    Backtrack,
    ChannelMaxPool,
    Correlation,
    CorrelationLookup,
    GaussianPool,
    MergeMatches,
    NearestUpsample,
    RadialMask,
    Resize,
    Splat,
    Warp,
)
from pycudaops.flow import Flow
from pycudaops.legacy import GaussianPoolCPU, GaussianPoolGPU
from pycudaops.matching import Matcher

STORED = {
    "Matcher-0.1.0": Matcher(downscale=3, max_scale=2, max_rotation=45, device="cpu"),
    "Matcher-0.1.0-limited": Matcher(downscale="auto", max_motion=40.5),
    "Flow-0.1.0": Flow(quality="fast", layout="CHW", detect_cuts=False, device="cpu"),
    "Flow-0.3.0": Flow(max_scale=2.5, max_rotation=90),
    "Warp-0.1.0": Warp(padding_mode="replicate", layout="NHWC"),
    "Warp-0.3.0": Warp(deterministic=True),
    "Warp-0.3.0-nearest": Warp(mode="nearest", layout="NHWC"),
    "Splat-0.3.0": Splat(0.5, layout="NHWC", deterministic=True),
    "Correlation-0.3.0": Correlation((0, 48), dilation=2, stride=(1, 3), mean=False, layout="NHWC"),
    "CorrelationLookup-0.3.0": CorrelationLookup(3, 2, layout="NHWC", deterministic=True),
    "Aggregate-0.1.0": Aggregate(3, norm=0.5, pool=False),
    "Backtrack-0.1.0": Backtrack(2, exclude_borders=False),
    "ChannelMaxPool-0.1.0": ChannelMaxPool(3, 2),
    "MergeMatches-0.1.0": MergeMatches(2, 3),
    "RadialMask-0.1.0": RadialMask(2.5, strength=0.75),
    "Argsort-0.1.0": Argsort(5, descending=True),
    "Argsort-0.2.0": Argsort(3, axis=0, index_type="int64"),
    "GaussianPool-0.1.0": GaussianPool(
        (3, 4),
        (2, 1),
        ((1, 0), (2, 3)),
        sigma=(1.5, 2),
        mean=(0.25, -0.5),
        normalize="l2",
        padding_mode="reflect",
        layout="NHWC",
    ),
    "NearestUpsample-0.1.0": NearestUpsample((2, 3), layout="CHWN"),
    "Resize-0.3.0": Resize(scale=(0.5, 2, 1.25), mode="cubic", align_corners=True, antialias=True, layout="NDHWC"),
    "Resize-0.3.0-size": Resize(7, mode="area", layout="NCW"),
    "GaussianPool-0.3.0": GaussianPool((3, 4, 5), 2, ((1, 0), 2, 1), layout="NCDHW"),
    "GaussianPoolGPU-0.1.0": GaussianPoolGPU(32, 1, 6, 6, 3, 2, 3, 1, 1, 0.5, 0.25, 0),
    "GaussianPoolCPU-0.1.0": GaussianPoolCPU(32, 1, 6, 6, 3, 2, 3, 1, 1, 0.5, 0.25, 0),
}


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("pickles").iterdir()), ids=lambda path: path.stem)
def test_stored_layer_opens_whole(path):
    assert repr(pickle.loads(path.read_bytes())) == repr(STORED[path.stem])
