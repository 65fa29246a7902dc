"""Sizes past 32 bits: for real on a GPU, and everywhere by making small arrays take the same kernels."""

import numpy as np
import pytest

from pycudaops import (
    Aggregate,
    Argsort,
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
from pycudaops.layers import nearest_upsample, radial_mask
from pycudaops.layers.aggregate import plan as aggregate_plan
from pycudaops.layers.pooling import fast, general, wide
from pycudaops.testing.cases.images import both_passes
from pycudaops.testing.checks.attempts import run_case
from pycudaops.testing.checks.compare import compare, generator_for
from pycudaops.testing.checks.samples import check_samples
from pycudaops.testing.declarations import aggregate, backtrack, channel_max_pool, matcher
from pycudaops.testing.declarations import radial_mask as masks
from pycudaops.testing.declarations.argsort import scatter_case, sort_case
from pycudaops.testing.declarations.correlation import correlation_case
from pycudaops.testing.declarations.correlation_lookup import lookup_case
from pycudaops.testing.declarations.splat import splat_case
from pycudaops.testing.declarations.warp import warp_case


@pytest.mark.parametrize(
    "layer",
    [
        GaussianPool(3, 2, 1),
        GaussianPool(3, 2, 1, layout="NHWC"),
        GaussianPool(17, 2, 8),
        GaussianPool(17, 9, 8),  # Only the general kernel takes such a stride.
        NearestUpsample(),
    ],
    ids=repr,
)
def test_wide_indices(monkeypatch, gpu_name, layer):
    for module in (fast, general, nearest_upsample):
        monkeypatch.setattr(module, "needs_wide_index", lambda *counts: True)
    monkeypatch.setattr(fast, "supports", lambda problem: len(problem.down.taps) <= fast.MAX_TAPS)
    for case in both_passes(layer, (2, 16, 9, 11)):
        assert run_case(case, emulate=gpu_name is None) <= 1


def test_wide_windows_with_wide_indices(monkeypatch, gpu_name):
    monkeypatch.setattr(wide, "needs_wide_index", lambda *counts: True)
    monkeypatch.setattr(wide, "supports", lambda problem: True)
    blur = GaussianPool(17, 1, 8, padding_mode="reflect", layout="NHWC")
    for case in both_passes(blur, (2, 16, 19, 21)):
        assert run_case(case, emulate=gpu_name is None) <= 1


def test_radial_mask_with_wide_indices(monkeypatch, gpu_name):
    monkeypatch.setattr(radial_mask, "needs_wide_index", lambda *counts: True)
    assert run_case(masks.mask_case(RadialMask(3), "fprop", (3, 4, 9, 11)), emulate=gpu_name is None) <= 1


def test_unpooled_aggregate_with_wide_indices(monkeypatch, gpu_name):
    monkeypatch.setattr(aggregate_plan, "counts_fit", lambda level: False)
    for method in ("fprop", "bprop"):
        case = aggregate.aggregate_case(Aggregate(1, pool=False), method, (2, 3, 40, 50))
        assert run_case(case, emulate=gpu_name is None) <= 1


@pytest.mark.parametrize("sides", [(13, 18), (14, 19)])
def test_matcher_with_the_kernels_for_wide_images(monkeypatch, gpu_name, sides):
    monkeypatch.setattr(aggregate_plan.Averaging, "_walk", lambda self, backward: False)
    assert run_case(matcher.correlation_case(sides, 48), emulate=gpu_name is None) <= 1


def volumes_past_two_to_the_32():
    """Each kernel of the pyramid: the fast ones, and the general ones on maps too wide for those."""
    for shape in ((150, 147, 385, 513), (97, 100, 211, 2101)):
        yield from aggregate.benchmarks_for(Aggregate(1), shape, "float16")
        yield from aggregate.benchmarks_for(Aggregate(2, pool=False), shape, "float16")
        yield backtrack.benchmark_for(1, shape, "float16")
    yield from masks.benchmarks_for((150, 147, 385, 513), "float16")
    for shape in ((1, 22050, 385, 513), (3, 7350, 385, 513), (2, 2000, 131, 8201)):
        yield from channel_max_pool.benchmarks_for(ChannelMaxPool(4), shape, "float16")


def test_more_than_two_to_the_32_elements(gpu):
    """One test, so that only one of these holds the card's memory at a time."""
    if gpu.free_bytes() < 66e9:
        pytest.skip("needs 66 GB of device memory")
    cases = [
        *both_passes(GaussianPool(3, 2, 1), (7, 33, 250, 251), "float16"),
        *both_passes(GaussianPool(3, 2, 1, layout="NHWC"), (7, 96, 150, 151), "float16"),
        *both_passes(GaussianPool(17, 4, 8), (7, 33, 250, 251), "float16"),
        *both_passes(GaussianPool(17, 9, 8), (7, 33, 250, 251), "float16"),
        *both_passes(GaussianPool(19, 1, 9, padding_mode="reflect"), (3, 11, 250, 251), "float16"),
        *both_passes(NearestUpsample(), (7, 33, 125, 126), "float16"),
        *both_passes(Resize(scale=(1.5, 1.7)), (3, 11, 125, 126), "float16"),
        *both_passes(Resize(scale=(2, 0.1, 0.1), layout="NDHWC"), (3, 8, 9, 70, 71), "float16"),
        *(warp_case(Warp(), method, (3, 11, 250, 251), "float16") for method in ("fprop", "bprop")),
    ]
    for method in ("fprop", "bprop"):
        cases += [
            splat_case(Splat(), method, (3, 11, 250, 251), "float16"),
            correlation_case(Correlation(), method, (1, 70, 60, 61), "float16"),
            lookup_case(CorrelationLookup(), method, (1, 70, 60, 61), "float16"),
        ]
    for k, shape in [(None, (30001, 200)), (None, (2001, 3000)), (9, (201, 30000)), (None, (31, 200_000))]:
        cases += [sort_case(Argsort(k), shape, "float16", "random"), scatter_case(k, shape, "float16")]
    while cases:
        case = cases.pop()  # A layer keeps the arrays of its `fprop`, so it must go with its case.
        inputs = case.inputs(generator_for(case))
        expected = case.results(inputs)
        repeats = 2**32 // max(array.size for array in (*inputs, *expected)) + 2
        outs = [gpu.allocate((repeats * len(result), *result.shape[1:]), result.dtype) for result in expected]
        case.bind([gpu.upload(data, repeats) for data in inputs], outs, without="input_shape")()
        for period in (0, repeats // 2, repeats - 2, repeats - 1):
            for i, result in enumerate(expected):
                assert compare(gpu.download(gpu.window(outs[i], period * result.size, result.shape)), result) <= 1, case
        del outs
    for row in volumes_past_two_to_the_32():
        arrays, outs = check_samples(row.case, row.sampler)
        assert max(array.size for array in arrays + outs) > 2**32
        del arrays, outs
    check_merge_past_two_to_the_32(gpu)
    check_flow_on_a_large_batch(gpu)


def check_flow_on_a_large_batch(gpu):
    """Its scratch space is many times 2^32 bytes. Every pair is the same, and so must its flow be."""
    gpu.release_memory()
    count, flow = 96, Flow()
    scene = np.random.default_rng(0).integers(256, size=(1, 280, 490, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    pair = scene[:, :1080, :1920], scene[:, 3:1083, 5:1925]
    expected = gpu.download(flow.estimate(*map(gpu.upload, pair)).backward)
    assert np.allclose(np.median(expected, axis=(0, 1, 2)), (5, 3), atol=0.1)
    found = flow.estimate(*(gpu.upload(image, count) for image in pair)).backward
    for number in (0, count // 2, count - 1):
        assert abs(gpu.download(gpu.window(found, number * expected.size, expected.shape)) - expected).mean() < 1e-3


def check_merge_past_two_to_the_32(gpu):
    """The matches lie in the accumulator's last rows."""
    side, layer = 27_000, MergeMatches(0, 4)
    corres = np.random.default_rng(0).random((3, 5, 6), np.float32)
    corres[..., :2] = 4 * np.moveaxis(np.indices((3, 5))[::-1], 0, -1) + 2
    expected = layer.fprop(corres, np.eye(3), np.zeros((3, side, 6), np.float32))
    shift, merged = 4 * (side - 3), gpu.upload(np.zeros((1, side, 6), np.float32), side)
    for records in (corres, expected):
        records[..., 1] += shift * (records[..., 4] > 0)
    layer.fprop(gpu.upload(corres), [[1, 0, 0], [0, 1, shift], [0, 0, 1]], merged)
    assert merged.size - expected.size > 2**32
    assert expected.any()
    assert compare(gpu.download(gpu.window(merged, merged.size - expected.size, expected.shape)), expected, True) == 0
