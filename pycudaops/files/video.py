"""Decodes a video's frames with PyAV."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, dropwhile
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.extras import needs_extra
from pycudaops.files.frames import Frame
from pycudaops.files.refusals import unreadable
from pycudaops.images.pictures import MAX_PIXELS

with needs_extra("video", "A video"):
    import av
    from av.sidedata.sidedata import SideDataContainer

_TEXT_CODECS = ("ansi", "bintext", "xbin", "idf")  # FFmpeg takes text files for films of a terminal.


def open_video(path: Path) -> tuple[Any, Any]:
    """Return the container and its video stream, or raise a one-line `ValueError`."""
    not_video = ValueError(f"{path} is not a video, or is damaged. Give a video, a folder of images, or two images")
    try:
        # The prefix and the option keep FFmpeg from reading the name as a URL or as a pattern.
        container = av.open(f"file:{path}", container_options={"pattern_type": "none"}, metadata_errors="ignore")
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise unreadable(path, error.strerror) from None
        raise not_video from None
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None or stream.name in _TEXT_CODECS:
        container.close()
        raise not_video
    # A broken frame is an error, and is not patched up. PyAV's default threads, by slices, give it at its own packet.
    stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
    return container, stream


def packets(container: Any, *streams: Any) -> Iterator[Any]:
    """Give the packets that hold data, up to the end or to what cannot be parsed."""
    try:
        yield from (packet for packet in container.demux(*streams) if packet.size)
    except av.FFmpegError:
        return


def decode(stream: Any, some_packets: Iterator[Any]) -> Iterator[Any]:
    """Give the frames in the order in which they are shown, and None where the decoder fails."""
    for packet in chain(some_packets, [None]):
        try:
            yield from stream.decode(packet)
        except av.FFmpegError:
            yield None


def _packets_from(container: Any, stream: Any, key: int) -> Iterator[Any] | None:
    """Skip to the keyframe at time `key`. Return None if it is behind."""
    ahead = dropwhile(lambda packet: not packet.is_keyframe or packet.pts < key, packets(container, stream))
    first = next(ahead, None)
    return chain([first], ahead) if first is not None and first.pts == key else None


def _stamped_frames(path: Path, key: int | None, seek: bool = True) -> Iterator[tuple[int, Any]]:
    """Give the frames from the keyframe at time `key`, or from the start, each with its `Place.stamp`."""
    container, stream = open_video(path)
    with container:
        if key is None:
            yield from enumerate(filter(None, decode(stream, packets(container, stream))))
            return
        if seek:
            with suppress(av.FFmpegError):
                container.seek(key, stream=stream)
        if ahead := _packets_from(container, stream, key):
            yield from ((frame.pts, frame) for frame in filter(None, decode(stream, ahead)))
        elif seek:  # The file's own index is missing or wrong.
            yield from _stamped_frames(path, key, seek=False)


class _Decoder:
    """Decodes forwards, and seeks where that skips frames. One thread uses it."""

    def __init__(self) -> None:
        self._ahead: Iterator[tuple[int, Any]] | None = None
        self._stamp, self._decoded, self._number = -inf, None, 0

    def decode(self, frame: Frame) -> Any:
        assert frame.place
        stamp, key, fault = frame.place
        if fault:
            raise ValueError(f"{frame.path} {fault}")
        if self._ahead is None or (key is not None and key > self._stamp and frame.number > self._number + 1):
            self._ahead, self._stamp = _stamped_frames(frame.path, key), -inf
        self._number = frame.number
        while self._stamp < stamp:
            self._stamp, self._decoded = next(self._ahead, (inf, None))
        if self._stamp != stamp or self._decoded is None or self._decoded.is_corrupt:
            raise ValueError(f"{frame} is broken, and those up to the next keyframe may show its damage")
        return self._decoded


def _pixels(decoding: Future[Any]) -> Array:
    """Return RGB, with 16 bits if the video has more than 8, and turned or mirrored as its display matrix says."""
    frame = decoding.result()
    is_deep = any(component.bits > 8 for component in frame.format.components)
    pixels: Array = frame.to_ndarray(format="rgb48le" if is_deep else "rgb24", threads=1)
    # `frame.side_data` would keep a new container that refers to the frame, and leave both to the cycle collector.
    if matrix := SideDataContainer(frame).get("DISPLAYMATRIX"):  # type: ignore[call-arg]
        # The stored (x, y) is shown at (x * xx + y * yx, x * xy + y * yy).
        (xx, xy), (yx, yy) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
        if abs(xy) > abs(xx):
            pixels, xx, yy = pixels.swapaxes(0, 1), yx, xy
        pixels = pixels[:: -1 if yy < 0 else 1, :: -1 if xx < 0 else 1]
    return np.ascontiguousarray(pixels)


def read_frames(frames: Sequence[Frame], pool: Executor) -> Iterator[Future[Array]]:
    """One thread decodes in order, and `pool` converts to RGB."""
    decoder = _Decoder()
    with ThreadPoolExecutor(1) as in_order:
        for frame in frames:
            yield pool.submit(_pixels, in_order.submit(decoder.decode, frame))
