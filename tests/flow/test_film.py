"""The H.264 film of a clip's pictures."""

from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

from pycudaops.flow import Flow, colour_flow
from tests.flow.clips import pan, save_video

UNEVEN = [0, 1, 4, 6, 7, 12]


def anamorphic(turn):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(turn)

    return prepare


@pytest.mark.parametrize(
    ("name", "settings", "seconds", "aspect"),
    [
        ("wide.mp4", {"prepare": anamorphic(0)}, 5 / 30, Fraction(4, 3)),
        ("turned.mp4", {"prepare": anamorphic(90)}, 5 / 30, Fraction(3, 4)),
        ("uneven.ts", {"times": UNEVEN}, 12 / 30, 1),
        ("slow.mkv", {"times": range(0, 5400, 900)}, 150, 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_film_has_its_sources_length_and_shape(run, tmp_path, name, settings, seconds, aspect):
    assert run(f"{save_video(tmp_path / name, pan(6), **settings)} --picture {tmp_path}/film.mp4").exit_code == 0
    with pytest.importorskip("av").open(tmp_path / "film.mp4") as container:
        stream, frame = container.streams.video[0], next(container.decode())
        assert (container.duration / 1e6, stream.sample_aspect_ratio) == (pytest.approx(seconds, rel=0.01), aspect)
        assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)


@pytest.mark.slow
def test_the_same_pictures_give_the_same_film(tmp_path):
    """x264's AVX-512 code differs only now and then, and most often on nearly flat pictures such as these."""
    pytest.importorskip("av")
    from pycudaops.files import film

    flow = Flow(quality="fast", device="cpu")
    pictures = [colour_flow(flow.estimate(a, b).forward, scale=1.28) for a, b in pairwise(pan(20))]
    random, films = np.random.default_rng(0), set()
    for _ in range(100):
        # Freeing these leaves other contents in the encoder's buffers each time.
        litter = [random.bytes(size) for size in random.integers(10, 60_000, size=300)]
        del litter
        with film.recording(tmp_path / "film.mp4", rate=Fraction(25)) as add:
            for picture in pictures:
                add(film.prepare(picture))
        films.add((tmp_path / "film.mp4").read_bytes())
    assert len(films) == 1
