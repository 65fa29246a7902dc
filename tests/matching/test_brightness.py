"""Pictures match whatever their type and range, and still ones stand still."""

import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw, ImageFont

from pycudaops.images.pictures import prepare
from pycudaops.matching import densify

SCENE = np.asarray(Image.fromarray(skimage.data.astronaut()).convert("L"))
A, B = SCENE[60:156, 150:310], SCENE[56:152, 144:304]


def with_pixels(image, value, count):
    image = image.copy()
    image.flat[np.random.default_rng(0).choice(image.size, count, replace=False)] = value
    return image


FORMS = {
    "10 bits in 16": lambda x: x.astype(np.uint16) * 4,
    "12 bits in 16": lambda x: x.astype(np.uint16) * 16,
    "14 bits in 16, big-endian": lambda x: (x.astype(np.uint16) * 64).astype(">u2"),
    "12 bits over 65535": lambda x: x * np.float32(16 / 65535),
    "20 bits in 32": lambda x: x.astype(np.uint32) << 12,
    "one bright pixel": lambda x: with_pixels(x / 255, 2.5, 1),
    "a few huge pixels": lambda x: with_pixels(x / 255, 1e300, 3),
    "stuck pixels": lambda x: with_pixels(x.astype(np.uint16) * 16, 65535, 3),
    "normalised": lambda x: (x / 255 - 0.449) / 0.226,
    "-1 to 1": lambda x: (x / 127.5 - 1).astype(np.float16),
    "thermal": lambda x: x.astype(np.uint16) * 2 + 29000,
    "signed": lambda x: (x.astype(np.int16) - 128).astype(np.int8),
    "far from zero": lambda x: x.astype(np.int64) + 2**40,
    "faint beside its offset": lambda x: 0.5 + x * 1e-9,
    "tiny": lambda x: x * 1e-12,
    "eight times darker": lambda x: x // 8,
    "pale": lambda x: 220 + x // 8,
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_any_range_gives_the_matches_of_8_bits(matcher, form):
    expected = set(map(tuple, matcher().match(A, B)[:, :4].tolist()))
    for pair in ((FORMS[form](A), B), (FORMS[form](A), FORMS[form](B))):
        found = set(map(tuple, matcher().match(*pair)[:, :4].tolist()))
        assert len(found & expected) > 0.9 * max(len(found), len(expected)) > 180


def test_an_ordinary_picture_keeps_its_levels():
    for image in (A, A // 2 + 30, skimage.data.coffee()):
        np.testing.assert_array_equal(prepare("test", "image", image).levels, np.atleast_3d(image))


@pytest.mark.parametrize("darkness", [1, 3, 12, 40])
@pytest.mark.parametrize("form", [lambda x: x.astype(np.uint16) * 257, lambda x: x / 255, lambda x: x.astype("f4")])
def test_lossless_forms_of_a_dark_picture_have_the_same_levels(form, darkness):
    dark = A // darkness
    np.testing.assert_array_equal(prepare("test", "a", form(dark)).levels, prepare("test", "a", dark).levels)


def test_a_small_thing_on_black_is_stretched_too():
    image = np.zeros((400, 600), np.uint16)
    image[100:130, 200:230] = 16 * A[:30, :30].astype(np.uint16)
    assert 100 < prepare("test", "image", image).levels.max() < 255


@pytest.mark.parametrize("form", [np.uint8, np.uint16, lambda x: x / 255, lambda x: np.uint16(x * 64)])
def test_a_black_frames_noise_is_not_magnified(form):
    noise = np.random.default_rng(0).normal(16, 1.5, (96, 160)).round()
    assert prepare("test", "image", form(noise)).levels.std() < 2


def still_frames():
    y, x = np.indices((128, 224))
    thing, letterboxed = np.zeros((2, *y.shape), np.uint8)
    thing[40:88, 90:138], letterboxed[32:96] = SCENE[80:128, 180:228], SCENE[100:164, 100:324]
    card = Image.new("L", (224, 128), 20)
    ImageDraw.Draw(card).text((50, 50), "THE END", 255, ImageFont.load_default(28))
    boards = {f"squares of {side}": (x // side + y // side) % 2 * 200 + 20 for side in (5, 16)}
    return {"thing": thing, "bars": letterboxed, "card": np.asarray(card), "stripes": x // 6 % 2 * 250, **boards}


STILL = still_frames()


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.7])
@pytest.mark.parametrize("name", STILL)
def test_a_frame_against_itself_stands_still(matcher, name, noise):
    a, b = np.random.default_rng(0).normal(STILL[name] + 3, noise, (2, 128, 224)).round().clip(0, 255).astype(np.uint8)
    matches = matcher().match(a, b)
    np.testing.assert_array_equal(matches[:, 2:4], matches[:, :2])
    assert np.abs(densify(matches, a)).max() < 1


def test_a_search_stands_still_too(matcher):
    board = STILL["squares of 16"][:64, :64]
    matches = matcher(max_rotation=90).match(board, board)
    assert len(matches) > 0
    np.testing.assert_array_equal(matches[:, 2:4], matches[:, :2])


@pytest.mark.parametrize("step", [2, 12])
def test_a_thing_that_moves_on_black_still_moves(matcher, step):
    a = STILL["thing"]
    flow = densify(matcher().match(a, np.roll(a, step, axis=1)), a)
    assert np.abs(flow[46:82, 96:132] - (step, 0)).max() < 0.5
