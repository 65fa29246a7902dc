"""Clips in the image formats that FFmpeg does not play: TIFF stacks, and animated WebP."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path

from PIL import ExifTags, Image, ImageSequence

from pycudaops.core.elements import Array
from pycudaops.files.frames import DEFAULT_RATE, Clip, Frame
from pycudaops.files.images import TIFF_STARTS, decoding, turned_upright
from pycudaops.files.refusals import require_size
from pycudaops.images.pictures import pixels_of


def _raise(error: ValueError) -> Array:
    raise error


def _read_pages(frames: Sequence[Frame]) -> Iterator[Callable[[], Array]]:
    from pycudaops.files import tiff

    with decoding(path := frames[0].path), path.open("rb") as file, tiff.opened(file) as stack:
        for frame in frames:
            try:
                with decoding(str(frame)):
                    pixels = partial(turned_upright, *stack.read(frame.number - 1))
            except ValueError as error:  # The pages after a damaged one may be whole.
                pixels = partial(_raise, error)
            yield pixels


def _list_pages(path: Path) -> Clip:
    from pycudaops.files import tiff

    with decoding(path), path.open("rb") as file, tiff.opened(file) as stack:
        stack.require_sequence()
        count = stack.count + stack.is_cut_short  # One more frame stands for those that are lost.
        faults = {count: f"{path} is cut short"} if stack.is_cut_short else {}
    return Clip([Frame(number, path, _read_pages) for number in range(1, count + 1)], faults)


def _read_animation(frames: Sequence[Frame]) -> Iterator[Callable[[], Array]]:
    with decoding(frames[0].path), Image.open(frames[0].path, formats=["WEBP"]) as image:
        for frame in frames:
            image.seek(frame.number - 1)
            yield partial(turned_upright, pixels_of(image), image.getexif().get(ExifTags.Base.Orientation))


def _list_animation(path: Path) -> Clip:
    with decoding(path), Image.open(path, formats=["WEBP"]) as image:
        require_size(*image.size)
        # Pillow knows how long a frame is shown only once it has decoded it, which copying does.
        milliseconds = [frame.copy().info.get("duration", 0) for frame in ImageSequence.Iterator(image)]
    rate = Fraction(1000 * len(milliseconds), sum(milliseconds)) if any(milliseconds) else DEFAULT_RATE
    return Clip([Frame(number, path, _read_animation) for number in range(1, len(milliseconds) + 1)], rate=rate)


def list_frames(path: Path) -> Clip | None:
    """Return None if the file is neither a TIFF nor a WebP."""
    with path.open("rb") as file:
        start = file.read(12)
    if start.startswith(TIFF_STARTS):
        return _list_pages(path)
    return _list_animation(path) if (start[:4], start[8:]) == (b"RIFF", b"WEBP") else None
