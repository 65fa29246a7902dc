"""The frames of a clip, which is a video, a stack of pages, a folder of images, or two images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from pycudaops.core.elements import Array

DEFAULT_RATE = Fraction(25)  # frames a second where the source has none, as in FFmpeg

FrameReader = Callable[[Sequence["Frame"]], Iterator[Callable[[], Array]]]
"""Goes through some frames of one file, in order. For each it gives a function that any thread may call for its pixels.

It pickles, to go to a cluster. It raises `ValueError` if it cannot go on.
"""


class Landmark(NamedTuple):
    """How to reach a frame of a video by seeking, and how to know that it is the frame that playing gives."""

    keyframe_time: int  # where to seek to, in the stream's units
    time: int  # the frame's own presentation time
    checksum: int  # of its decoded samples


class Frame(NamedTuple):
    """It is all that a worker needs to read the frame."""

    number: int  # from 1
    path: Path
    reader: FrameReader | None = None  # None if the file is one image
    landmark: Landmark | None = None

    def __str__(self) -> str:
        return f"frame {self.number} of {self.path}" if self.reader else str(self.path)


@dataclass(frozen=True)
class Clip:
    frames: Sequence[Frame]
    faults: Mapping[int, str] = field(default_factory=dict)
    """Why a frame cannot be used, by its number."""
    gaps: Mapping[int, str] = field(default_factory=dict)
    """Where frames are lost, by the number of the frame after them."""
    rate: Fraction = DEFAULT_RATE
    pixel_aspect: Fraction = Fraction(1)
    is_playlist: bool = False
    """Whether the frames are really in other files, so that the file's size and time say nothing about them."""

    def fault_of_pair(self, a: Frame, b: Frame) -> str:
        """Return why there can be no flow from `a` to `b`, or an empty string."""
        between = range(a.number + 1, b.number + 1) if self.gaps else ()
        gap = next((self.gaps[number] for number in between if number in self.gaps), "")
        return self.faults.get(a.number) or self.faults.get(b.number) or gap
