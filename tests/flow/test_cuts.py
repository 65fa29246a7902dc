"""Unrelated frames are a cut, whatever lies over them, and frames of one scene are none."""

from itertools import permutations

import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw

SCENE = skimage.data.astronaut()


def lettered(image, text, corner, size):
    picture = Image.fromarray(image)
    ImageDraw.Draw(picture).text(corner, text, fill="white", font_size=size, stroke_width=2, stroke_fill="black")
    return np.asarray(picture)


@pytest.mark.slow
@pytest.mark.parametrize(("level", "noise"), [(4, 0.5), (8, 2), (128, 40)])
def test_two_frames_of_noise_are_a_cut(flow, level, noise):
    a, b = np.random.default_rng(0).normal(level, noise, (2, 96, 128, 3)).round().clip(0, 255).astype(np.uint8)
    motion = flow().estimate(a, b)
    assert motion.cut
    assert not any(field.any() for field in list(vars(motion).values())[:4])
    kept = flow(detect_cuts=False).estimate(a, b)
    assert (kept.cut, kept.overlap, kept.forward.any()) == (True, motion.overlap, True)


@pytest.mark.slow
@pytest.mark.parametrize("bars", [(0, 0), (30, 0), (30, 30)], ids=["whole", "letterbox", "window"])
def test_different_scenes_are_cuts(flow, bars):
    scenes = (getattr(skimage.data, name)()[40:200, 150:370] for name in ("astronaut", "coffee", "chelsea"))
    framed = [np.pad(scene, [bars[:1] * 2, bars[1:] * 2, (0, 0)]) for scene in scenes]
    a, b = (np.stack(frames) for frames in zip(*permutations(framed, 2), strict=True))
    assert flow(quality="fast").estimate(a, b).cut.all()


def test_a_small_thing_in_a_noisy_dark_is_no_cut(flow):
    a, b = np.random.default_rng(0).normal(12, 1.5, (2, 200, 260)).round().astype(np.uint8)
    a[80:110, 100:130] = b[82:112, 105:135] = SCENE[100:130, 200:230, 1]
    motion = flow().estimate(a, b)
    assert (motion.cut, np.abs(motion.forward[85:105, 105:125] - (5, 2)).max() < 0.5) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("overlay", ["subtitle", "inset"])
def test_an_overlay_hides_no_cut(flow, overlay):
    frames = [getattr(skimage.data, name)()[40:256, 60:444].copy() for name in ("astronaut", "coffee", "chelsea")]
    if overlay == "subtitle":
        frames = [lettered(frame, "The train leaves at a quarter past nine", (45, 185), 17) for frame in frames]
    else:
        for frame in frames:
            frame[4:58, 4:100] = SCENE[::4, ::4][20:74, 16:112]
    assert flow(quality="fast").estimate(np.stack(frames), np.roll(frames, 1, axis=0)).cut.all()


def test_two_title_cards_are_a_cut_and_one_that_rolls_is_none(flow):
    first, second = (
        lettered(np.zeros((144, 256), np.uint8), text, (50, 55), 24) for text in ("Chapter One", "The End")
    )
    assert flow(quality="fast").estimate(first, second).cut
    assert not flow(quality="fast").estimate(first, np.roll(first, -5, axis=0)).cut


def test_a_still_camera_behind_a_large_thing_is_no_cut(flow):
    """The thing changes so much that none of it can be followed."""
    a, b = np.repeat([SCENE[100:244, 100:356]], 2, axis=0)
    a[10:, 45:210], b[10:, 45:210] = (
        image[100:234, 200:365] for image in (skimage.data.coffee(), skimage.data.chelsea())
    )
    motion = flow(quality="fast").estimate(a, b)
    assert (motion.cut, motion.forward_valid[:, :30].mean() > 0.9) == (False, True)
    assert motion.forward_valid[30:, 60:195].mean() < 0.03


@pytest.mark.slow
def test_the_smallest_frames_are_no_cuts(flow):
    corners = np.random.default_rng(0).integers(20, 270, size=(20, 2))
    a, b = (np.stack([SCENE[y + v : y + v + 16, x + u : x + u + 16] for y, x in corners]) for u, v in ((0, 0), (1, -1)))
    assert not flow().estimate(a, b).cut.any()
