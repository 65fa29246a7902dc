import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

from pycudaops import Aggregate, Backtrack, ChannelMaxPool, Error
from pycudaops.core import memory
from pycudaops.images import accuracy
from pycudaops.matching import Matcher, densify, engines, search
from pycudaops.matching.correlation import Correlate
from pycudaops.matching.descriptors import PackDescriptors
from pycudaops.matching.levels import levels_above
from pycudaops.matching.pipeline import MatchImages
from pycudaops.runtime.placement import Placement
from pycudaops.testing.cases import scenes
from pycudaops.testing.cases.scenes import moved_pair
from pycudaops.testing.declarations.matcher import unit
from pycudaops.testing.emulator import Emulator
from tests.planning import plan_of

PAIR = moved_pair(88, 64, (6, 4))
ASTRONAUT = Image.fromarray(skimage.data.astronaut())


def whole_pyramid(patches, positions, radius=None):
    """The method as it is written down, with level 0 stored whole."""
    volumes, weights = [np.maximum(np.einsum("ijd,yxd->ijyx", patches, positions), 0) ** 1.4], None
    i, j, y, x = np.indices(volumes[0].shape, sparse=True)
    beyond = np.hypot(y - 4 * i - 2, x - 4 * j - 2) > (radius or np.inf)
    volumes[0][beyond] = 0
    while min(volumes[-1].shape[2:]) > 5:
        upper, weights = Aggregate(len(volumes)).fprop(volumes[-1], weights)
        if not weights.any():
            break
        volumes.append(np.maximum(upper, 0) ** 1.4)
    volumes[0][beyond] = -np.inf
    for level in range(len(volumes) - 1, 0, -1):
        Backtrack(level).fprop(volumes[level], volumes[level - 1])
    return volumes


def random_descriptors(grid, sides, depth):
    rng = np.random.default_rng(depth)
    return [unit(rng.standard_normal((*shape, depth), np.float32)) for shape in (grid, sides)]


@pytest.mark.parametrize(("grid", "sides"), [((5, 7), (23, 30)), ((1, 9), (50, 41)), ((3, 2), (90, 100))])
def test_pieces_give_what_the_whole_pyramid_does(grid, sides):
    patches, positions = random_descriptors(grid, sides, 8)
    volumes = whole_pyramid(patches, positions)
    assert [level.upper for level in levels_above((*grid, *sides))] == [volume.shape for volume in volumes[1:]]
    maps = volumes[0].reshape(-1, sides[0] * sides[1])
    best = np.arange(len(maps)) * maps.shape[1] + maps.argmax(axis=1)
    kept = best[np.isin(best, ChannelMaxPool(4).fprop(maps.reshape(1, -1, *sides))[1])]
    i, j, y, x = np.unravel_index(kept, volumes[0].shape)
    expected = np.column_stack([4 * j + 2, 4 * i + 2, x, y, maps.flat[kept]])
    np.testing.assert_allclose(Matcher(device="cpu").match_descriptors(patches, positions), expected, rtol=1e-5)


@pytest.mark.parametrize(("grid", "sides"), [((7, 6), (27, 66)), ((1, 3), (14, 9))])
def test_kernels_find_the_same_bests_in_noise(device, grid, sides):
    """Here blocks are also won by scores that gained nothing. Each winner must be the best but for rounding."""
    descriptors = [given.astype(np.float16) for given in random_descriptors(grid, sides, 48)]
    best, _, _ = Correlate()(*descriptors)
    scores, pairs, mutual = map(device.download, Correlate()(*map(device.upload, descriptors)))
    level_0 = whole_pyramid(*(given.astype(np.float32) for given in descriptors))[0]
    np.testing.assert_allclose(scores, best, atol=4e-3)
    np.testing.assert_allclose(level_0.flat[pairs], best, atol=4e-3)
    i, j, y, x = np.unravel_index(pairs, level_0.shape)
    np.testing.assert_array_equal((i * grid[1] + j)[: len(mutual)], np.arange(len(mutual)))
    np.testing.assert_array_equal(
        (y // 4 * (sides[1] // 4) + x // 4)[len(mutual) :], np.arange(len(pairs) - len(mutual))
    )
    np.testing.assert_array_equal(mutual, np.isin(pairs[: len(mutual)], pairs[len(mutual) :]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grid", "sides", "radius"),
    [
        ((9, 6), (35, 27), 0.5),
        ((9, 18), (39, 70), 7),
        ((12, 3), (17, 66), 13),
        ((2, 35), (9, 131), 70.3),
        ((3, 2), (50, 9), 5),
        ((5, 57), (13, 190), 30),
    ],
)
def test_positions_beyond_the_radius_never_compete(side, grid, sides, radius):
    descriptors = [given.astype(np.float16) for given in random_descriptors(grid, sides, 48)]
    scores, pairs, mutual = map(side.download, Correlate(radius)(*map(side.upload, descriptors)))
    level_0 = whole_pyramid(*(given.astype(np.float32) for given in descriptors), radius)[0]
    of_blocks = ChannelMaxPool(4).fprop(level_0.reshape(1, -1, *sides))[0]
    best = np.append(level_0.max(axis=(2, 3)), of_blocks)
    np.testing.assert_array_equal(pairs >= 0, found := best > -np.inf)
    np.testing.assert_allclose(scores, np.where(found, best, 0), atol=4e-3)
    np.testing.assert_allclose(level_0.flat[pairs[found]], best[found], atol=4e-3)
    np.testing.assert_array_equal(mutual, (np.isin(pairs, pairs[len(mutual) :]) & found)[: len(mutual)])


def test_max_motion_resolves_a_repeating_texture_to_the_near_copy(matcher):
    wall = np.tile(PAIR[0][:24, :24], (5, 8, 1))
    a, b = wall[:96, 4:132], wall[:, :168].copy()
    b[:, :48] //= 2  # The copies further on are better.
    free, limited = (matcher(max_motion=limit).match(a, b) for limit in (None, 11))
    assert np.median(free[:, 2] - free[:, 0]) > 11
    assert np.hypot(*(limited[:, 2:4] - limited[:, :2]).T).max() <= 11
    assert np.mean((limited[:, 2:4] - limited[:, :2] == (4, 0)).all(axis=1)) > 0.9
    assert len(limited) > 170
    np.testing.assert_array_equal(matcher(max_motion=1e9).match(a, b), free)


@pytest.mark.parametrize(
    ("a", "b", "factor"),
    [
        ((16, 16), (16, 16), 2),
        ((720, 1280), (720, 1280), 2),
        ((728, 1280), (720, 1280), 3),
        ((1920, 1080), (1080, 1920), 3),
        ((2160, 3840), (2160, 3840), 6),
        ((2160, 3840), (200, 300), 2),
    ],
)
def test_the_automatic_downscale_follows_from_the_sizes(a, b, factor):
    images = [np.broadcast_to(np.float32("nan"), shape) for shape in (a, b)]
    assert (Matcher(downscale="auto").downscale_for(*images), Matcher(downscale=5).downscale_for(*images)) == (
        factor,
        5,
    )


def test_matching_uses_the_automatic_downscale(matcher, monkeypatch):
    auto = matcher(downscale="auto")
    np.testing.assert_array_equal(auto.match(*PAIR), matcher().match(*PAIR))
    monkeypatch.setattr("pycudaops.matching.matcher._AUTOMATIC_WORK", 30_000)
    np.testing.assert_array_equal(auto.match(*PAIR), matcher(downscale=3).match(*PAIR))


@pytest.mark.slow
def test_the_whole_matcher_runs_under_emulation(monkeypatch):
    monkeypatch.setattr(Placement, "_find_gpu", lambda self: Emulator())
    emulated, host = Matcher(device="gpu"), Matcher(device="cpu")
    for pair in (PAIR, (PAIR[0][:40, 8:] / 255, PAIR[1] // 4), PAIR):  # Kept arrays are replaced, and then again.
        matches, expected = emulated.match(*pair), host.match(*pair)
        np.testing.assert_array_equal(matches[:, :4], expected[:, :4])
        np.testing.assert_allclose(matches[:, 4], expected[:, 4], rtol=4e-3)
    positions = random_descriptors((1, 1), (21, 25), 30)[1]
    for put in (np.asarray, Emulator().upload):
        matches = emulated.match_descriptors(put(positions[5:17:4, 3:23:4].copy()), put(positions))
        assert (matches[:, 2:4] - matches[:, :2]).tolist() == [[1, 3]] * 15


def test_a_run_is_one_plan_whose_size_is_known_beforehand():
    plan = plan_of(MatchImages(2, half=True), *[((375, 1242, 3), "uint8")] * 2)
    assert {"describe_pixels", "cut_patches", "correlate_up", "read_bests"} < {
        launch.kernel for launch in plan.launches
    }
    needed = engines.DeviceEngine(Emulator()).bytes_for_images((375, 1242), (375, 1242), 2)
    assert plan.scratch_bytes < needed < 1.03 * plan.scratch_bytes


@pytest.mark.parametrize("level_0", [(46, 155, 188, 622), (135, 240, 541, 961), (2, 300, 9, 2400), (300, 2, 2400, 9)])
def test_level_0_is_never_stored(level_0):
    scratch = plan_of(Correlate(), ((*level_0[:2], 144), "float16"), ((*level_0[2:], 144), "float16")).scratch_bytes
    assert scratch < (0.36 if min(level_0) > 9 else 0.8) * 2 * np.prod(level_0, dtype=float)


@pytest.mark.slow
def test_accuracy_on_the_motorcycle(matcher):
    a, b, truth = scenes.motorcycle()
    a, b = (np.asarray(Image.fromarray(image[:, :740]).reduce(2)) for image in (a, b))
    truth, matches = truth[::2, :740:2] / 2, matcher().match(a, b)
    assert (matches.dtype, matches.shape[1]) == (np.float32, 5)
    assert len(matches) > 1150
    assert accuracy.precision(matches, truth) > 0.945  # The method gives 0.955 on the pair at its full size.
    within_3, within_10 = accuracy.flow_accuracy(densify(matches, a, 2), truth)
    assert (within_3 > 0.85, within_10 > 0.96) == (True, True)


@pytest.mark.parametrize("downscale", [1, 2])
def test_coordinates_are_pixel_centres_of_the_originals(matcher, downscale):
    matches = matcher(downscale=downscale).match(*PAIR)
    assert ((matches[:, :2] + 0.5) % (4 * downscale) == 2 * downscale).all()
    assert np.median(matches[:, 2:4] - matches[:, :2], axis=0).tolist() == [6, 4]


def test_images_may_differ_in_size(matcher):
    matches = matcher().match(PAIR[0][8:48, 16:72], PAIR[1])
    assert np.median(matches[:, 2:4] - matches[:, :2], axis=0).tolist() == [22, 12]


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.uint16) * 257,
        lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
        lambda x: x / 255,
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.int64),
        lambda x: np.dstack([x, np.full_like(x[..., 0], 255)]),
        lambda x: np.asfortranarray(x),
        lambda x: x.astype(np.uint16),
        lambda x: x * 257.0,
        lambda x: x.astype(np.uint32) * 0x01010101,
        lambda x: Image.fromarray(x).convert("RGBA"),
        lambda x: torch.tensor(x).permute(2, 0, 1).contiguous().permute(1, 2, 0),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
    ],
)
def test_each_form_of_an_array_gives_the_same_matches(matcher, form):
    np.testing.assert_allclose(matcher().match(*map(form, PAIR)), matcher().match(*PAIR), rtol=1e-3)


@pytest.mark.parametrize("colour", [0, 130, 0.5, -7e9, (9, 200, 40)])
def test_a_blank_image_gives_no_matches(matcher, colour):
    blank = np.full((64, 88, 3), colour)
    for pair in ((blank, blank), (PAIR[0], blank), (blank, PAIR[1])):
        assert matcher().match(*pair).shape == (0, 5)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    files = {
        "cgroup": "3:cpu:/other\n0::/pod/job\n",
        "pod/job/memory.max": "max\n",
        "pod/job/memory.current": "5000000\n",
        "pod/memory.max": "300000000\n",
        "pod/memory.current": "250000000\n",
        "pod/memory.stat": "anon 7\ninactive_file 50000000\n",
        "memory/memory.limit_in_bytes": "90000000\n",
        "memory/memory.usage_in_bytes": "20000000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    with pytest.raises(MemoryError, match=r"but 0\.1 GB is free"):
        Matcher(device="cpu").match(*moved_pair(640, 480, (0, 0)))
    (tmp_path / "cgroup").write_text("4:memory:/docker/hidden\n")
    assert memory.available_bytes() == 70_000_000


def test_threads_share_a_matcher(matcher):
    shared, pairs = matcher(), [moved_pair(64 + 8 * n, 48, (2 * n, 2)) for n in range(4)] * 2
    with ThreadPoolExecutor(4) as pool:
        for pair, matches in zip(pairs, pool.map(lambda pair: shared.match(*pair), pairs), strict=True):
            np.testing.assert_array_equal(matches, matcher().match(*pair))


@pytest.mark.slow
@pytest.mark.parametrize(("degrees", "code"), [(90, 2), (45, 1), (-45, 7)])
def test_rotation_search(matcher, degrees, code):
    a = ASTRONAUT.resize((128, 128))
    b = a.rotate(-degrees, Image.Resampling.BICUBIC)
    matches = matcher(max_rotation=90)._match(np.asarray(a), np.asarray(b))
    turned = ((matches[:, :2] - 63.5) @ [1, 1j]) * np.exp(1j * np.radians(degrees))
    assert len(matches) > 100
    assert np.mean(np.abs(turned - (matches[:, 2:4] - 63.5) @ [1, 1j]) < 3) > 0.85
    assert np.mean(matches[:, 5] == code) > 0.9


@pytest.mark.parametrize("flipped", [False, True])
def test_scale_search(matcher, flipped):
    pair = [np.asarray(ASTRONAUT.resize((side, side))) for side in (88, 176)]
    matches = matcher(max_scale=3)._match(*pair[:: -1 if flipped else 1])
    small, large = (matches[:, 2:4], matches[:, :2]) if flipped else (matches[:, :2], matches[:, 2:4])
    assert len(matches) > 80
    assert np.mean(np.abs(2 * (small + 0.5) - (large + 0.5)).max(axis=1) < 1) > 0.9
    assert np.median(matches[:, 5]) == (-16 if flipped else 16)


def test_runs_cover_the_range_and_stop_at_tiny_images():
    def codes(max_scale, max_rotation):
        return sorted(
            run.code
            for run in search.list_runs(
                (40, 40), (70, 70), 2, max_scale, search.turns_between(-max_rotation, max_rotation)
            )
        )

    assert codes(1.4, 44) == [0]
    assert codes(1.41, 45) == [-8, -7, -1, 0, 1, 7, 8, 9, 15]
    assert codes(1, 360) == list(range(8))
    assert codes(1e9, 0) == [-16, -8, 0, 8, 16, 24, 32]


@pytest.mark.parametrize(("dtype", "depth"), [(np.float32, 128), (np.float16, 30), (np.float64, 512)])
def test_a_callers_descriptors(matcher, request, gpu_name, dtype, depth):
    positions = random_descriptors((1, 1), (41, 53), depth)[1].astype(dtype)
    descriptors = [positions[5:37:4, 3:51:4].copy(), positions]
    results = [matcher().match_descriptors(*descriptors)]
    if gpu_name:
        results.append(Matcher().match_descriptors(*map(request.getfixturevalue("gpu").upload, descriptors)))
    for matches in results:
        assert len(matches) == 8 * 12
        assert (matches[:, 2:4] - matches[:, :2] == (1, 3)).all()


def test_descriptors_are_matched_by_direction_whatever_their_lengths(matcher):
    positions = random_descriptors((1, 1), (41, 53), 24)[1]
    patches = positions[5:37:4, 3:51:4].copy()
    positions[0, :3] = [[0], [np.nan], [np.inf]]
    lengths = [10 ** np.random.default_rng(0).uniform(-25, 25, (*each.shape[:2], 1)) for each in (patches, positions)]
    expected = matcher().match_descriptors(patches, positions)
    assert (expected[:, 2:4] - expected[:, :2]).tolist() == [[1, 3]] * (8 * 12)
    found = matcher().match_descriptors(np.float32(patches * lengths[0]), np.float32(positions * lengths[1]))
    np.testing.assert_allclose(found, expected, rtol=2e-3)


def test_the_kernel_scales_descriptors_to_unit_length(device):
    given = np.float32([[[3e30, 4e30], [3e-30, -4e-30], [0, 0], [1, np.nan], [np.inf, 1]]])
    packed = device.download(PackDescriptors()(device.upload(given)))
    np.testing.assert_array_equal(packed[0, :, :2], np.float16([[0.6, 0.8], [0.6, -0.8], [0, 0], [0, 0], [0, 0]]))


def test_descriptors_do_not_cross_sides(device):
    patches, positions = random_descriptors((2, 2), (8, 8), 4)
    with pytest.raises(TypeError, match="both be on the host"):
        Matcher().match_descriptors(device.upload(patches), positions)
    with pytest.raises(TypeError, match="if device is not 'cpu'"):
        Matcher(device="cpu").match_descriptors(device.upload(patches), device.upload(positions))


def test_a_job_too_large_names_the_downscale_that_fits(matcher, monkeypatch):
    for engine in (engines.HostEngine, engines.DeviceEngine):
        monkeypatch.setattr(engine, "bytes_free", lambda self: 2 * 10**9)
    image = np.zeros((3000, 4000), np.uint8)
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB of .*memory, but 2.0 GB is free") as refusal:
        matcher().match(image, image)
    fits = int(re.search(r"--downscale (\d+) fits", str(refusal.value))[1])
    with pytest.raises(Error, match=f"--downscale {fits} fits"):
        matcher(downscale=fits - 1).match(image, image)


def test_auto_says_once_that_it_uses_the_cpu(gpu_name, capsys):
    auto = Matcher()
    auto.match(*PAIR), auto.match(*PAIR)
    assert capsys.readouterr().err.count("using the CPU") == (gpu_name is None)
