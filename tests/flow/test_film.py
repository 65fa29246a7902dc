"""The H.264 film of a clip's pictures."""

from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

from pycudaops.flow import Flow, colour_flow
from tests.flow.clips import pan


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
