"""The frames of a clip, which is a video, a folder of images, or two images."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

DEFAULT_RATE = Fraction(25)  # frames a second where the source has none, as in FFmpeg


class Place(NamedTuple):
    """Where a frame is in a video."""

    stamp: int  # its presentation time, or with no `key` how many frames the decoder gives before it
    key: int | None  # the time of the keyframe that decoding can start from
    fault: str = ""  # why it cannot be read, if that is already known


class Frame(NamedTuple):
    """It is all that a worker needs to read the frame."""

    number: int  # from 1
    path: Path
    place: Place | None = None  # None for an image

    def __str__(self) -> str:
        return f"frame {self.number} of {self.path}" if self.place else str(self.path)


class Clip(NamedTuple):
    frames: Sequence[Frame]
    rate: Fraction = DEFAULT_RATE
