"""Signs that a video is cut short, in the formats whose demuxer or decoder says nothing of it."""

from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

from pycudaops.core.extras import needs_extra
from pycudaops.files.video_pixels import checksum

with needs_extra("video", "A video"):
    import av

_TAIL_BYTES = 1024
_TRANSPORT_PACKETS = ((188, 188), (192, 188), (204, 204))  # each size, and how far before its end the sync byte is
_UNKNOWN_RIFF_SIZE = 2**32 - 1  # what is written to a pipe


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read()


class Ending:
    """Keeps a video's last packets as they go by, to look at them once it has ended."""

    def __init__(self, path: Path, container: Any, stream: Any) -> None:
        self._path, self._container, self._stream, self._format = path, container, stream, container.format.name
        self._count, self._group = 0, list[Any]()  # the packets from the last keyframe, or only the last one
        self._is_unsized = stream.codec_context.name in ("h264", "hevc") and self._format in (
            stream.codec_context.name,
            "mpegts",
            "mpeg",
        )

    def add(self, packet: Any) -> None:
        if packet.is_keyframe or not self._is_unsized:
            self._group.clear()
        self._group.append(packet)
        self._count += 1

    def is_inside_a_frame(self) -> bool:
        """Whether the last packet may be unfinished, though it is given out and decoded as if it were whole."""
        if self._format == "gif":
            return not _tail(self._path).rstrip(b"\0\r\n ").endswith(b";")
        if self._format == "dv":
            return bool(self._container.size % self._group[-1].size)
        if self._format == "mpegts":
            tail = _tail(self._path)
            if not any(set(tail[-sync::-size]) == {0x47} for size, sync in _TRANSPORT_PACKETS):
                return True
        # Where nothing stores a packet's size, these decoders take zeros for its missing bytes. If other bytes give
        # another picture, then some were missing.
        return self._is_unsized and self._last_group(b"") != self._last_group(b"\x55" * 64)

    def _last_group(self, filler: bytes) -> list[int]:
        """Return the checksums of the frames from the last keyframe, with `filler` after the last packet."""
        decoder: Any = av.CodecContext.create(self._stream.codec_context.name, "r")
        decoder.extradata, decoder.thread_count = self._stream.codec_context.extradata, 1
        checksums: list[int] = []
        for packet in (*self._group[:-1], av.Packet(bytes(self._group[-1]) + filler), None):
            with suppress(av.FFmpegError):
                checksums += map(checksum, decoder.decode(packet))
        return checksums

    def promises_more(self) -> bool:
        """Whether the container shows that there should be more frames."""
        last, size, stream = self._group[-1], self._container.size, self._stream
        if self._format == "yuv4mpegpipe":  # Its demuxer drops an unfinished frame.
            return bool(last.pos + last.size < size)
        if self._format == "mxf":
            return bool(self._count * last.duration < (stream.duration or 0))
        if self._format == "avi" and self._count < stream.frames:  # A whole one also counts its repeated frames.
            with self._path.open("rb") as file:
                if size < int.from_bytes(file.read(8)[4:], "little") < _UNKNOWN_RIFF_SIZE:
                    return True
        return any(entry.pos >= (size or inf) for entry in stream.index_entries[-1:])
