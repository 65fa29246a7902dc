"""Writes pictures as an H.264 film, which takes its name only when it is whole."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from pycudaops.core.cores import core_count
from pycudaops.core.drafts import draft_beside
from pycudaops.core.elements import Array
from pycudaops.core.extras import needs_extra
from pycudaops.files import outputs
from pycudaops.files.records import Claim

with needs_extra("video", "A video"):
    import av

_PIXEL_FORMAT = "yuv420p"  # which every player shows. It needs even sides.
_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's numbers for that matrix, primaries and transfer, and for that range
# Without cpu-independent, x264's AVX-512 code gives other bytes for the same pictures from run to run.
_X264_OPTIONS = {"preset": "veryfast", "crf": "18", "x264-params": "cpu-independent=1"}
_NTSC_DENOMINATOR = 1001  # as in 30000/1001
_MOST_THREADS = 8  # Each holds frames of its own.


def prepare(picture: Array) -> Any:
    """Convert RGB to what a film takes. Any thread may do it."""
    if picture.shape[0] % 2 or picture.shape[1] % 2:
        picture = np.pad(picture, [(0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)], mode="edge")
    frame = av.VideoFrame.from_numpy_buffer(picture, "rgb24")
    return frame.reformat(format=_PIXEL_FORMAT, dst_colorspace="itu709", dst_color_range=_LIMITED_RANGE, threads=1)


class _Film:
    """It has the size of its first picture."""

    def __init__(self, container: Any, rate: Fraction, pixel_aspect: Fraction) -> None:
        self._container, self._pixel_aspect = container, pixel_aspect
        # The rate's numerator becomes the file's ticks a second, so it is kept small. A slow rate needs more digits.
        self._rate = rate.limit_denominator(_NTSC_DENOMINATOR * ceil(1 / rate))
        self._stream: Any = None
        self._added = self._encoded = 0

    def add(self, frame: Any) -> None:
        """None gives a black frame, so that the pictures after it keep their places."""
        self._added += 1
        if self._stream is None and frame is not None:
            self._start(frame.width, frame.height)
        while self._stream and self._encoded < self._added:
            is_black = frame is None or self._encoded < self._added - 1
            shown = prepare(np.zeros((*self._size, 3), np.uint8)) if is_black else frame
            shown.pts, shown.time_base = self._encoded, 1 / self._rate
            self._container.mux(self._stream.encode(shown))
            self._encoded += 1

    def _start(self, width: int, height: int) -> None:
        self._stream = stream = self._container.add_stream("libx264", self._rate, options=_X264_OPTIONS)
        self._size, codec = (height, width), stream.codec_context
        codec.width, codec.height, codec.pix_fmt = width, height, _PIXEL_FORMAT
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range, codec.sample_aspect_ratio = _LIMITED_RANGE, self._pixel_aspect
        codec.thread_type, codec.thread_count = "FRAME", min(core_count(), _MOST_THREADS)

    def finish(self) -> bool:
        """Return whether there was any picture."""
        if self._stream:
            self._container.mux(self._stream.encode())
        self._container.close()
        return self._stream is not None


@contextmanager
def recording(
    path: Path, rate: Fraction, pixel_aspect: Fraction = Fraction(1), claim: Callable[[], Claim] | None = None
) -> Iterator[Callable[[Any], None]]:
    """Give a film's `add`. It replaces `path` if the block ends well. A failure raises a one-line `ValueError`.

    `claim` is called at the end, when it is known how the pairs went.
    """
    try:
        with draft_beside(Path(os.path.realpath(path))) as draft:
            container = av.open(f"file:{draft.name}", "w", format="mp4")
            try:
                film = _Film(container, rate, pixel_aspect)
                yield film.add
                if film.finish():
                    os.fsync(draft)
                    outputs.give_name(draft, path, claim() if claim else None)
            finally:
                with suppress(av.FFmpegError):
                    container.close()
    except (OSError, av.FFmpegError) as error:
        raise outputs.failure(path, error.strerror) from None
