"""`Flow` as its callers see it: on the GPU if there is one, and otherwise on the CPU and under emulation."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import scipy.ndimage
import skimage.data
import torch
from PIL import Image

from pycudaops import Error
from pycudaops.core import memory
from pycudaops.flow import Flow, pipeline
from pycudaops.flow.method import QUALITIES, Method
from pycudaops.images import accuracy
from pycudaops.runtime.arrays import to_host
from pycudaops.runtime.placement import Placement
from pycudaops.testing.cases import scenes
from pycudaops.testing.cases.scenes import moved_pair
from pycudaops.testing.emulator import Emulator
from tests.planning import plan_of

SCENE = skimage.data.astronaut()
SMALL = moved_pair(56, 40, (3, 2))
qualities = pytest.mark.parametrize("quality", ["best", "fast"])


def fields(motion):
    return [to_host(getattr(motion, field.name)) for field in dataclasses.fields(motion)]


def assert_same(first, second):
    for one, other in zip(fields(first), fields(second), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quality", "mean", "within_1", "wrong"), [("best", 1.6, 0.87, 0.03), ("fast", 2.05, 0.81, 0.05)]
)
def test_accuracy_on_the_motorcycle(flow, quality, mean, within_1, wrong):
    a, b, truth = scenes.motorcycle()
    motion = flow(quality=quality).estimate(a, b)
    errors = accuracy.endpoint_errors(motion.forward, truth)
    assert (errors.mean() < mean, np.mean(errors < 1) > within_1, motion.cut) == (True, True, False)
    trusted = accuracy.endpoint_errors(motion.forward, np.where(motion.forward_valid[..., None], truth, np.nan))
    assert trusted.mean() < 0.85 * errors.mean()
    assert (np.sum(trusted > 3) < wrong * errors.size, np.sum(trusted <= 3) > 0.8 * errors.size) == (True, True)


@qualities
def test_a_pan_of_a_fraction_of_a_pixel(flow, quality):
    moved = scipy.ndimage.shift(SCENE.astype(float), (0.25, 0.5, 0)).round().clip(0, 255).astype(np.uint8)
    motion = flow(quality=quality).estimate(SCENE[40:240, 100:340], moved[40:240, 100:340])
    for found, sign in ((motion.forward, 1), (motion.backward, -1)):
        assert np.linalg.norm(found - sign * np.array([0.5, 0.25]), axis=2).mean() < 0.08


@pytest.mark.slow
@pytest.mark.parametrize(("quality", "side", "error"), [("best", 70, 0.1), ("fast", 90, 0.25)])
def test_a_thing_that_moves_far_across_a_turning_ground(flow, quality, side, error):
    """The fast quality has a quarter of the seeds, so it needs a larger thing."""
    y, x = np.indices((200, 300))
    turned = (x - 150 + 1j * (y - 100)) * 1.03 * np.exp(0.04j)
    ground = np.dstack([turned.real + 150 - x, turned.imag + 100 - y])
    b, thing = SCENE[100:300, 100:400].copy(), skimage.data.coffee()[200 : 200 + side, 300 : 310 + side]
    where = [100 + y + ground[..., 1], 100 + x + ground[..., 0]]
    a = np.dstack([scipy.ndimage.map_coordinates(band, where, order=1) for band in SCENE.transpose(2, 0, 1)])
    a[40 : 40 + side, 50 : 60 + side] = b[75 : 75 + side, 140 : 150 + side] = thing
    motion = flow(quality=quality).estimate(a, b)
    assert np.median(np.abs(motion.forward[45:105, 55:125] - (90, 35))) < error
    assert np.median(np.abs(motion.backward[80:140, 145:215] + (90, 35))) < error
    assert np.median(np.abs(motion.forward - ground)[170:195, 20:280]) < 0.2
    assert motion.forward_valid[50:100, 60:120].mean() > 0.9
    assert motion.forward_valid[85:135, 160:210].mean() < 0.1  # The thing hides this ground in b.


def test_what_leaves_the_frame_moves_with_its_neighbours(flow):
    """The picture is all strong edges, across which a neighbour's match must still outweigh a false hint."""
    assert np.linalg.norm(flow().estimate(*moved_pair(88, 64, (6, 4))).forward - (6, 4), axis=2).mean() < 0.1


@qualities
def test_a_frame_against_itself_stands_still(flow, quality):
    y, x = np.indices((64, 96))
    thing = np.pad(SCENE[100:120, 200:220, 0], [(22, 22), (38, 38)])
    for frame in (SCENE[:64, :96], thing, (x // 5 + y // 5) % 2, x // 6 % 2 * 9.0, 0 * x, SCENE[:16, :16]):
        motion = flow(quality=quality).estimate(frame, frame)
        assert max(np.abs(motion.forward).max(), np.abs(motion.backward).max()) < 0.1
        assert (motion.cut, motion.forward_valid.all(), motion.backward_valid.all()) == (False, True, True)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x / 255,
        lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
        lambda x: np.dstack([x, np.full_like(x[..., 0], 9)]),
        np.asfortranarray,
        Image.fromarray,
    ],
)
def test_each_lossless_form_gives_the_same_bits(flow, form):
    assert_same(flow().estimate(form(SMALL[0]), form(SMALL[1])), flow().estimate(*SMALL))


@pytest.mark.parametrize(
    "form", [lambda x: x.astype(np.uint16) * 16, lambda x: (x / 255 - 0.449) / 0.226, lambda x: x // 6]
)
def test_any_range_of_brightness(flow, form):
    assert np.median(np.abs(flow().estimate(*map(form, SMALL)).forward - (3, 2))) < 0.05


def test_layouts_batches_and_grey(flow):
    a, b = np.stack(SMALL), np.stack(SMALL[::-1])
    single, batch = fields(flow().estimate(*SMALL)), fields(flow().estimate(a, b))
    assert [(field.shape, field.dtype.name) for field in single] == [
        *[((40, 56, 2), "float32")] * 2,
        *[((40, 56), "bool")] * 2,
        ((), "float32"),
        ((), "bool"),
    ]
    planar = fields(flow(layout="CHW").estimate(np.moveaxis(a, 3, 1), np.moveaxis(b, 3, 1)))
    for one, many, apart in zip(single, batch, planar, strict=True):
        np.testing.assert_array_equal(many[0], one)
        np.testing.assert_array_equal(np.moveaxis(apart, 1, 3) if apart.ndim == 4 else apart, many)
    grey = [image[..., 0] for image in SMALL]
    assert_same(flow().estimate(*grey), flow().estimate(*(np.dstack([image] * 3) for image in grey)))
    assert flow(layout="CHW").estimate(*grey).forward.shape == (2, 40, 56)
    assert flow().estimate(a[:0], b[:0]).forward.shape == (0, 40, 56, 2)


def test_results_are_of_the_inputs_kind(flow, torch_device):
    motion = flow().estimate(*(torch.tensor(image, device=torch_device) for image in SMALL))
    assert {(type(field), field.device.type) for field in vars(motion).values()} == {(torch.Tensor, torch_device)}
    assert_same(motion, flow().estimate(*SMALL))


def test_it_is_captured_in_a_graph_so_it_never_waits(cuda):
    (a, b), flow = (torch.tensor(image, device=cuda) for image in SMALL), Flow()
    expected = flow.estimate(b, a)
    first, second = a.clone(), b.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        motion = flow.estimate(first, second)
    first.copy_(b), second.copy_(a), graph.replay()
    assert_same(motion, expected)


@pytest.mark.slow
def test_over_describes_each_frame_once(side, monkeypatch):
    frames, flow = [SCENE[100:132, 200 + 2 * n : 240 + 2 * n].copy() for n in range(3)], Flow(device="cpu")
    expected = [flow.estimate(*map(side.upload, pair)) for pair in pairwise(frames)]
    calls, describe = [], pipeline.DescribeFrame.__call__
    monkeypatch.setattr(pipeline.DescribeFrame, "__call__", lambda *given: calls.append(1) or describe(*given))
    for motion, wanted in zip(flow.over(map(side.upload, frames)), expected, strict=True):
        assert_same(motion, wanted)
    assert (len(calls), list(flow.over([])), list(flow.over(frames[:1]))) == (3, [], [])
    with pytest.raises(ValueError, match=r"Flow: frame 1 has shape \(31, 40, 3\), but must have that of frame 0"):
        list(flow.over([frames[0], frames[1][1:]]))


@pytest.mark.slow
@qualities
def test_the_kernels_agree_with_the_cpu(device, quality, monkeypatch):
    a, b = SCENE[60:160, 150:262].copy(), SCENE[57:157, 143:255].copy()
    expected, found = (
        Flow(quality=quality, device="cpu").estimate(*pair) for pair in ((a, b), map(device.upload, (a, b)))
    )
    assert np.abs(to_host(found.forward) - expected.forward).mean() < 0.01
    assert np.mean(to_host(found.backward_valid) != expected.backward_valid) < 0.01
    monkeypatch.setattr(Placement, "_find_gpu", lambda self: device)
    assert_same(Flow(quality=quality).estimate(a, b), found)


@pytest.mark.slow
def test_nan_on_a_device_gives_a_finite_flow_and_is_not_valid(device):
    a, b = (
        np.where(image > 200, bad, image).astype(np.float32)
        for image, bad in zip(SMALL, (np.nan, -np.inf), strict=True)
    )
    for pair in ((a, b), (a * np.nan, a * 1e35), (a * np.nan, a * np.nan)):
        forward, _, *masks = fields(Flow(detect_cuts=False).estimate(*map(device.upload, pair)))[:4]
        assert np.isfinite(forward).all()
        for image, valid in zip(pair, masks, strict=True):
            assert (valid[~np.isfinite(image).all(axis=2)].any(), valid.any()) == (False, pair[0] is a)
    with pytest.raises(TypeError, match="both be on the host, or both on a device"):
        Flow().estimate(device.upload(a), SMALL[1])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20, 20), (17, 700), (700, 17), (16, 9000)])
def test_odd_shapes(flow, shape):
    ground = moved_pair(shape[1] + 4, shape[0] + 4, (0, 0))[0]
    motion = flow(quality="fast").estimate(ground[1 : shape[0] + 1, 2 : shape[1] + 2], ground[: shape[0], : shape[1]])
    assert np.median(np.abs(motion.forward - (2, 1))) < 0.1


def plan_for(shape, quality="best"):
    return plan_of(pipeline.Estimate(shape, False, quality, True), (shape, "uint8"), (shape, "uint8"), None)


def test_a_new_size_compiles_nothing():
    compiled = {launch.source for launch in plan_for((375, 1242, 3)).launches}
    for shape in (
        (16, 16),
        (97, 131, 4),
        (1080, 1920, 3),
        (2161, 3841, 1),
        (3, 368, 496, 3),
        (9999, 10000),
        (16, 10**6),
    ):
        for quality in ("best", "fast"):
            assert {launch.source for launch in plan_for(shape, quality).launches} <= compiled


def test_the_hints_follow_the_size_with_no_jump():
    hd, cinema = (Method(1080, columns, QUALITIES["best"]).matcher_pixel(33_000) for columns in (1920, 2048))
    assert 3.9 < hd < cinema < 1.05 * hd


@pytest.mark.parametrize(("rows", "columns", "gigabytes"), [(375, 1242, 0.2), (1080, 1920, 0.5), (2160, 3840, 2)])
def test_arrays_between_stages_share_memory(rows, columns, gigabytes):
    assert plan_for((rows, columns, 3)).scratch_bytes < gigabytes * 1e9


@pytest.mark.parametrize("where", ["cpu", "gpu"])
def test_a_job_too_large_is_refused_with_the_remedy(monkeypatch, where):
    monkeypatch.setattr(memory, "available_bytes", lambda: 10**9)
    monkeypatch.setattr(Emulator, "free_bytes", lambda self: 10**9)
    monkeypatch.setattr(Placement, "_find_gpu", lambda self: Emulator())
    image = np.broadcast_to(np.uint8(0), (6000, 8000))
    with pytest.raises(MemoryError, match=r"Flow: this needs .* GB of .*memory, but 1.0 GB is free. Shrink") as refusal:
        Flow(device=where).estimate(image, image)
    assert isinstance(refusal.value, Error)


def test_a_batch_too_large_for_the_card_is_refused_with_the_remedy(cuda):
    images = torch.empty((40, 5000, 5000, 1), dtype=torch.uint8, device=cuda)
    with pytest.raises(torch.OutOfMemoryError, match=r"Flow: .* give fewer at once"):
        Flow().estimate(images, images)


@pytest.mark.slow
def test_threads_share_a_flow_that_was_pickled(flow):
    shared, pairs = pickle.loads(pickle.dumps(flow())), [moved_pair(32 + 8 * n, 32, (n, 1)) for n in range(3)] * 2
    with ThreadPoolExecutor(3) as pool:
        for pair, motion in zip(pairs, pool.map(lambda pair: shared.estimate(*pair), pairs), strict=True):
            assert_same(motion, flow().estimate(*pair))
