"""Plays a video with PyAV. Frame n is the nth that FFmpeg's decoder gives, counted from the start of the file."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from pycudaops.core.cores import core_count
from pycudaops.core.elements import Array
from pycudaops.core.extras import needs_extra
from pycudaops.files.frames import Frame
from pycudaops.files.refusals import unreadable
from pycudaops.files.video_pixels import Framing, checksum
from pycudaops.images.pictures import MAX_PIXELS

with needs_extra("video", "A video"):
    import av

_TEXT_CODECS = ("ansi", "bintext", "xbin", "idf")  # FFmpeg takes text files for films of a terminal.
_READING_THREADS = 6  # These keep ahead of the flow on a GPU. Each holds frames of its own.

# Before PyAV 19, which needs Python 3.12, a title that is not UTF-8 is an error unless this says otherwise.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
# From 19 it warns of an option that a demuxer does not take, and only that of single images takes this one.
warnings.filterwarnings("ignore", ".*'pattern_type'", module=__name__)


def open_video(path: Path, threads: int, is_strict: bool = False) -> tuple[Any, Any]:
    """Return the container and its video stream, or raise a one-line `ValueError`.

    A strict decoder raises an error at damage which FFmpeg would otherwise patch up or step over.
    """
    not_video = ValueError(f"{path} is not a video, or is damaged. Give a video, a folder of images, or two images")
    try:
        # The prefix and the option keep FFmpeg from reading the name as a URL or as a pattern.
        container = av.open(f"file:{path}", container_options={"pattern_type": "none"}, **_ANY_METADATA)
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise unreadable(path, error.strerror) from None
        raise not_video from None
    stream = container.streams.best("video")
    if (
        not isinstance(stream, av.VideoStream)
        or stream.codec_context is None
        or stream.codec_context.name in _TEXT_CODECS
    ):
        container.close()
        raise not_video
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)} | (
        {"err_detect": "crccheck+explode"} if is_strict else {}
    )
    stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", min(threads, core_count())
    return container, stream


def packets(container: Any, *streams: Any, on_error: Callable[[], None] = lambda: None) -> Iterator[Any]:
    """Give the packets that hold data, up to the end or to what cannot be parsed."""
    try:
        yield from (packet for packet in container.demux(*streams) if packet.size)
    except av.FFmpegError:
        on_error()
    except IndexError:  # PyAV may raise this after the last packet, if a new stream has appeared in mid-file.
        return


@contextmanager
def logged(level: int, of_this_thread: bool = False) -> Iterator[list[tuple[int, str, str]]]:
    """Collect FFmpeg's log, by default from a decoder's threads too. Each item is a level, a source and a message."""
    earlier_level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(level)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture(local=of_this_thread) as log:
            yield log
    finally:
        av.logging.set_level(earlier_level)
        av.logging.set_skip_repeated(skips)


def _play(path: Path, threads: int, from_time: int | None = None) -> Iterator[Any]:
    """Give the decoded frames. Like FFmpeg, go on after a packet that the decoder refuses."""
    container, stream = open_video(path, threads)
    with container:
        if from_time is not None:
            with suppress(av.FFmpegError):  # What comes of a seek is checked in any case.
                container.seek(from_time, stream=stream)
        for packet in chain(packets(container, stream), [None]):
            with suppress(av.FFmpegError):
                yield from stream.decode(packet)


def _pick(played: Iterable[Any], frames: Sequence[Frame], first_number: int) -> Iterator[tuple[Frame, Any]]:
    """Give each of `frames` with its decoded picture, from a stream that begins at frame `first_number`."""
    wanted = {frame.number: frame for frame in frames}
    numbers = range(first_number, max(wanted, default=0) + 1)
    return ((wanted[number], decoded) for number, decoded in zip(numbers, played, strict=False) if number in wanted)


@dataclass(frozen=True)
class VideoReader:
    """A `FrameReader`."""

    framing: Framing
    is_damaged: bool
    """Threads recover from damage in their own ways, and would not count the frames as the index did."""

    def __call__(self, frames: Sequence[Frame]) -> Iterator[Callable[[], Array]]:
        for frame, decoded in self._decoded(frames, threads=1 if self.is_damaged else _READING_THREADS):
            yield partial(self.framing.pixels, decoded, name=frame.path)

    def _decoded(self, frames: Sequence[Frame], threads: int) -> Iterator[tuple[Frame, Any]]:
        path, given = frames[0].path, 0
        if start := frames[0].landmark:
            # A keyframe is not always a place where a fresh decoder can start, and an index or a time may be wrong. So
            # seeking serves only for as long as it gives the very pictures that playing gave.
            played = islice(_play(path, threads, from_time=start.keyframe_time), frames[-1].number)
            sought = dropwhile(lambda decoded: decoded.pts != start.time, played)
            for frame, decoded in _pick(sought, frames, first_number=frames[0].number):
                if not frame.landmark or checksum(decoded) != frame.landmark.checksum:
                    break
                given += 1
                yield frame, decoded
        for frame, decoded in _pick(_play(path, threads), frames[given:], first_number=1):
            given += 1
            yield frame, decoded
        if given < len(frames):
            raise ValueError(f"{path} has changed since its frames were counted. Run it again")
