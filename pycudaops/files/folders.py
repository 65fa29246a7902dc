"""Lists a folder's images as the frames of a clip, and finds the gaps in their numbers."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from pycudaops.files.frames import Clip, Frame
from pycudaops.files.images import RENDER_SUFFIXES, SUFFIXES

_Parts = tuple[str | int, ...]
"""A file's stem, split into text at the even places and numbers at the odd ones."""


def is_frame_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES and not name.startswith(".")


def _parts(name: str) -> _Parts:
    parts = re.split(r"(\d+)", os.path.splitext(name)[0].casefold())
    return tuple(int(part) if i % 2 else part for i, part in enumerate(parts))


def _without_render_passes(named: Sequence[tuple[_Parts, str]]) -> list[tuple[_Parts, str]]:
    """Renderers save depth and the like as `depth_0001.exr` beside `image_0001.png`. Those are no frames."""
    pictured = {parts[1::2] for parts, name in named if not name.lower().endswith(RENDER_SUFFIXES)}
    return [
        (parts, name)
        for parts, name in named
        if not (name.lower().endswith(RENDER_SUFFIXES) and parts[1::2] in pictured)
    ]


def _after_gaps(stems: Sequence[_Parts]) -> list[int]:
    """Return the index of each stem whose number skips some, in a sequence that mostly rises by one step."""
    sequences = defaultdict[tuple[_Parts, _Parts], dict[int, int]](dict)  # by what is before and after the number
    for index, (earlier, later) in enumerate(pairwise(stems), 1):
        differing = [i for i, (old, new) in enumerate(zip(earlier, later, strict=False)) if old != new]
        if len(earlier) == len(later) and len(differing) == 1 and (place := differing[0]) % 2:
            sequences[later[:place], later[place + 1 :]][index] = int(later[place]) - int(earlier[place])
    found = []
    for steps in sequences.values():
        # A number that is a time has steps that vary a little, whereas a lost frame doubles one.
        usual = median_low(steps.values())
        if 2 * sum(4 * abs(step - usual) <= usual for step in steps.values()) >= len(steps):
            found += [index for index, step in steps.items() if 2 * step >= 3 * usual]
    return found


def list_frames(folder: Path) -> Clip:
    """The images go in natural order, so 2.png is before 10.png."""
    with os.scandir(folder) as entries:
        found = [entry.name for entry in entries if is_frame_name(entry.name) and not os.path.isdir(entry)]
    named = _without_render_passes(sorted((_parts(name), name) for name in found))
    if len(named) < 2:
        raise ValueError(f"{folder} holds {'one image' if named else 'no images'}, but flow needs two")
    frames = [Frame(number, folder / name) for number, (_, name) in enumerate(named, 1)]
    gaps = {
        frames[index].number: f"frames are missing between {frames[index - 1]} and {frames[index]}"
        for index in _after_gaps([parts for parts, _ in named])
    }
    return Clip(frames, gaps=gaps)
