"""Lists and reads the frames of a clip, whether it is a video or a folder of images."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path

from pycudaops.core.elements import Array
from pycudaops.files.frames import Clip, Frame
from pycudaops.files.images import SUFFIXES, read_image
from pycudaops.files.refusals import unreadable

_LONGEST_SHARED_STEP = 16


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.stem.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name


def is_frame_name(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def open_clip(path: Path) -> Clip:
    """List the frames of a folder or a video. One that has no pair of them raises a one-line `ValueError`."""
    try:
        if not path.is_dir():
            if not path.is_file() and path.stat():
                raise ValueError(f"{path} is a pipe or a device, but a video is read more than once. Save it first")
            from pycudaops.files import video_index

            return video_index.list_frames(path)
        images = sorted(
            (each for each in path.iterdir() if is_frame_name(each) and not os.path.isdir(each)), key=_natural_order
        )
    except OSError as error:
        raise unreadable(path, error.strerror) from None
    if len(images) < 2:
        raise ValueError(f"{path} holds {'one image' if images else 'no images'}, but flow needs two")
    return Clip([Frame(number, image) for number, image in enumerate(images, 1)])


def read_frames(frames: Sequence[Frame], pool: Executor) -> Iterable[Future[Array]]:
    """Start to read each of a clip's `frames`, which are in order, when it is asked for."""
    if not frames or frames[0].place is None:
        return (pool.submit(read_image, frame.path) for frame in frames)
    from pycudaops.files import video

    return video.read_frames(frames, pool)


def read_pairs(pairs: Sequence[tuple[Frame, Frame]], pool: Executor) -> Iterator[tuple[Future[Array], Future[Array]]]:
    """A frame that two pairs share is read once, unless too many frames would be held until its second use."""
    if pairs and pairs[0][1].number - pairs[0][0].number > _LONGEST_SHARED_STEP:
        yield from zip(*(read_frames(side, pool) for side in zip(*pairs, strict=True)), strict=True)
        return
    frames = sorted({frame for pair in pairs for frame in pair}, key=lambda frame: frame.number)
    unread, held = zip(frames, read_frames(frames, pool), strict=True), dict[Frame, Future[Array]]()
    for a, b in pairs:
        while b not in held:
            frame, reading = next(unread)
            held[frame] = reading
        yield held[a], held[b]
        held = {frame: reading for frame, reading in held.items() if frame.number > a.number}
