"""Lists and reads the frames of a clip, whether it is a video, a stack of pages or a folder of images."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path

from pycudaops.core.elements import Array
from pycudaops.files import folders, stacks
from pycudaops.files.frames import Clip, Frame
from pycudaops.files.images import read_image
from pycudaops.files.refusals import unreadable


def open_clip(path: Path, first: int = 1, last: int | None = None, for_seeking: bool = False) -> Clip:
    """List the frames. A source that has no pair of them raises a one-line `ValueError`.

    `first` and `last` are the frames that will be used, and a video is listed little further than that. With
    `for_seeking`, those frames of a video get the landmarks that let a reader start in the middle.
    """
    try:
        if path.is_dir():
            return folders.list_frames(path)
        if not path.is_file() and path.stat():
            raise ValueError(f"{path} is a pipe or a device, but a video is read more than once. Save it first")
        if not (clip := stacks.list_frames(path)):
            from pycudaops.files import video_index

            clip = video_index.list_frames(path, first, last, for_seeking)
    except OSError as error:
        raise unreadable(path, error.strerror) from None
    if len(clip.frames) < 2:
        held = "one frame" if clip.frames else "no frames"
        raise ValueError(f"{path} has {held}. Give a video, a folder of images, or two images")
    return clip


def read_frames(frames: Sequence[Frame], pool: Executor) -> Iterator[Future[Array]]:
    """Start to read each of a clip's `frames`, which are in order, when it is asked for."""
    if not frames or not (reader := frames[0].reader):
        yield from (pool.submit(read_image, frame.path) for frame in frames)
        return
    started = 0
    try:
        for pixels in reader(frames):
            started += 1
            yield pool.submit(pixels)
    except (ValueError, MemoryError) as error:
        (failed := Future[Array]()).set_exception(error)
        yield from [failed] * (len(frames) - started)
