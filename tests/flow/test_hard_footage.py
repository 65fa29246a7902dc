"""Noise, blur, patterns, small things, turns and guesses, at small sizes. The bounds are in pixels."""

import numpy as np
import pytest
import skimage.data
from scipy import ndimage

from pycudaops.flow import Flow
from pycudaops.runtime.arrays import to_host
from pycudaops.testing.cases import scenes

pytestmark = pytest.mark.slow

SCENE = skimage.data.astronaut()
qualities = pytest.mark.parametrize(("quality", "slack"), [("best", 1), ("fast", 1.5)])


def moved(degrees=0.0, zoom=1.0, shift=0j, shape=(200, 260)):
    """Return two grey views of one photograph, and the flow in both directions. It is NaN where a pixel leaves."""
    y, x = np.indices(shape)
    places, turn = x - shape[1] / 2 + 1j * (y - shape[0] / 2), zoom * np.exp(1j * np.radians(degrees))
    landings = places * turn + shift, (places - shift) / turn
    a, b = (ndimage.map_coordinates(SCENE.mean(axis=2), [230 + at.imag, 250 + at.real]) for at in (places, landings[1]))
    inside = ((abs(at.real) < shape[1] / 2 - 1) & (abs(at.imag) < shape[0] / 2 - 1) for at in landings)
    flows = (np.where(known, at - places, np.nan * (1 + 1j)) for at, known in zip(landings, inside, strict=True))
    return a, b, *(np.dstack([each.real, each.imag]) for each in flows)


def to_bytes(image):
    return image.round().clip(0, 255).astype(np.uint8)


def scores(found, valid, truth):
    """Return the mean error, and the shares that are valid and right, and valid but wrong."""
    known = np.isfinite(truth).all(axis=-1)
    errors, valid = np.linalg.norm(found - truth, axis=-1)[known], valid[known]
    return errors.mean(), np.mean(valid & (errors <= 3)), np.mean(valid & (errors > 3))


def forward_scores(motion, truth):
    return scores(motion.forward, motion.forward_valid, truth)


@qualities
@pytest.mark.parametrize(
    ("spoil", "both", "bound"),
    [
        pytest.param(lambda x, rng: x + rng.normal(0, 20, x.shape), True, 0.48, id="noise 20"),
        pytest.param(lambda x, rng: x + rng.normal(0, 50, x.shape), True, 0.82, id="noise 50"),
        pytest.param(lambda x, rng: 4 * rng.poisson(x.clip(0) / 85), True, 1.09, id="3 photons"),
        pytest.param(lambda x, rng: ndimage.gaussian_filter(x, 4), False, 1.45, id="defocus 4"),
        pytest.param(lambda x, rng: ndimage.uniform_filter1d(x, 15), False, 1.59, id="motion blur"),
        pytest.param(lambda x, rng: x / 10, False, 0.12, id="exposure"),
    ],
)
def test_spoilt_footage(flow, quality, slack, spoil, both, bound):
    """The bound is the error of OpenCV's DIS on the same pair, but for the exposure, where that has 3.2."""
    (a, b, truth, _), rng = moved(1, 1.02, 6.3 - 2.6j), np.random.default_rng(0)
    motion = flow(quality=quality).estimate(to_bytes(spoil(a, rng) if both else a), to_bytes(spoil(b, rng)))
    error, right, _ = forward_scores(motion, truth)
    assert (motion.cut, error < slack * bound, right > 0.5) == (False, True, True)


def test_noise_on_a_real_pair(flow):
    """Smoothing everything would pass the test above, but has an error of 10 here. DIS has 6.9."""
    a, b, truth = (each[100:380, 200:600] for each in scenes.motorcycle())
    a, b = to_bytes(np.mean([a, b], axis=3) + np.random.default_rng(0).normal(0, 20, (2, *a.shape[:2])))
    assert forward_scores(flow().estimate(a, b), truth)[0] < 6.9


def board(x, y, side=11):
    return (x // side + y // side) % 2


@qualities
@pytest.mark.parametrize(
    ("draw", "motion", "noise"),
    [
        pytest.param(board, (3, 2), 0, id="board"),
        pytest.param(lambda x, y: board(x, y, 45), (2, -5), 0, id="large board"),
        pytest.param(lambda x, y: 0.5 + 0.5 * np.sin(x / 2.1), (3, 0), 0, id="stripes"),
        pytest.param(lambda x, y: np.maximum(abs(x - 100), abs(y - 90)) < 30, (-3, 5), 0, id="square"),
        pytest.param(lambda x, y: np.exp(2 * (np.cos(x / 6) + np.cos(y / 6) - 2)), (9.4, -6.7), 3, id="noisy dots"),
    ],
)
def test_the_least_motion_wins_in_a_pattern(flow, quality, slack, draw, motion, noise):
    (y, x), rng = np.indices((200, 260)), np.random.default_rng(0)
    a, b = (to_bytes(255 * draw(x - u, y - v) + rng.normal(0, noise, x.shape)) for u, v in ((0, 0), motion))
    found = flow(quality=quality).estimate(a, b)
    error, _, wrong = forward_scores(found, np.where(a[..., None] > 0, motion, np.nan))
    assert (found.cut, error < 0.3 * slack, wrong < 0.01) == (False, True, True)


def test_a_pattern_in_a_scene_moves_with_that(flow):
    scene = SCENE[60:290, 100:400].copy()
    scene[70:150, 100:200] = 40 + 180 * board(*np.indices((80, 100)), side=6)[..., None]
    found = flow().estimate(scene[20:220, 30:290], scene[11:211, 1:261]).forward
    assert np.abs(found[50:130, 70:170] - (29, 9)).mean() < 0.3


@pytest.mark.parametrize(("size", "motion"), [(16, (-8, 6)), (32, (24, -18)), (48, (-45, 70))])
def test_a_small_thing_that_moves_far(flow, size, motion):
    ground = ndimage.zoom(skimage.data.coffee()[100:200, 200:330], (3, 3, 1), order=1)
    a, b, truth = ground[2:, 1:].copy(), ground[:-2, :-1].copy(), np.full((298, 389, 2), np.nan)
    y, x = np.nonzero(np.hypot(*(np.indices((size, size)) - (size - 1) / 2)) < size / 2)
    a[110 + y, 170 + x] = b[110 + motion[1] + y, 170 + motion[0] + x] = SCENE[340 + 2 * y, 130 + 2 * x]
    truth[110 + y, 170 + x] = motion
    found = flow().estimate(a, b)
    assert np.mean(np.linalg.norm(found.forward - truth, axis=2)[110 + y, 170 + x] < 3) > 0.7
    assert forward_scores(found, truth)[2] < 0.1


@pytest.mark.parametrize(("degrees", "zoom"), [(50, 1), (180, 1), (0, 2.1)])
def test_a_large_turn_is_not_valid_and_wrong(flow, degrees, zoom):
    a, b, truth, _ = moved(degrees, zoom)
    assert forward_scores(flow(detect_cuts=False).estimate(a, b), truth)[2] < 0.03


@pytest.mark.parametrize(
    ("degrees", "zoom", "search"),
    [(-37, 1, {"max_rotation": 40}), (0, 2.1, {"max_scale": 2}), (80, 0.65, {"max_rotation": 90, "max_scale": 1.6})],
)
def test_turns_and_zooms_are_found_by_a_search_or_a_guess(flow, degrees, zoom, search):
    a, b, forward, backward = moved(degrees, zoom, 4 + 3j)
    for motion in (flow(**search).estimate(a, b), flow().estimate(a, b, guess=1.02 * forward + 3)):
        for error, right, wrong in (
            forward_scores(motion, forward),
            scores(motion.backward, motion.backward_valid, backward),
        ):
            assert (error < 0.3, right > 0.85, wrong < 0.01) == (True, True, True)
        leaves = np.isnan(forward[..., 0])
        assert motion.forward_valid[leaves].sum() <= 0.05 * leaves.sum()


def test_a_search_changes_nothing_where_nothing_turns(flow):
    a, b, *_ = moved(shift=3j, shape=(64, 96))
    (found,) = flow(max_rotation=45).over([a, b])
    np.testing.assert_array_equal(found.forward, flow().estimate(a, b).forward)


def test_a_guess_picks_the_repeat_and_a_wrong_or_missing_one_does_no_harm(flow):
    y, x = np.indices((150, 200))
    guess = np.broadcast_to(np.float16([23, -20])[:, None, None], (2, *x.shape))
    motion = flow(layout="CHW").estimate(board(x, y), board(x - 25, y + 21), guess=guess)
    assert np.abs(motion.forward[:, 25:, :170].T - (25, -21)).mean() < 0.3
    assert np.abs(motion.backward[:, :125, 30:].T - (-25, 21)).mean() < 0.3

    a, b, truth, _ = moved(shift=6.3 - 2.6j, shape=(100, 130))
    assert forward_scores(flow().estimate(a, b, guess=np.full_like(truth, 30)), truth)[0] < 0.1
    without = flow().estimate(a, b, guess=np.full_like(truth, np.nan))
    np.testing.assert_array_equal(without.forward, flow().estimate(a, b).forward)


def test_a_search_and_a_guess_on_a_device(device):
    a, b, truth, _ = moved(90, shape=(64, 64))
    pair = list(map(device.upload, (a, b)))
    for motion in (Flow(max_rotation=70).estimate(*pair), Flow().estimate(*pair, guess=device.upload(truth))):
        assert scores(to_host(motion.forward), to_host(motion.forward_valid), truth)[0] < 0.1
    with pytest.raises(TypeError, match="a and guess must both be on the host, or both on a device"):
        Flow().estimate(*pair, guess=truth)
