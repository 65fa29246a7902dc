"""Reads OpenEXR and DPX, in which renders and film scans come, through FFmpeg."""

import struct
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.extras import needs_extra
from pycudaops.images.pictures import MAX_PIXELS

with needs_extra("video", "An EXR or DPX image"):
    import av

    from pycudaops.files.video_pixels import rgb

_TILED, _MULTI_PART = 0x200, 0x1000  # flags in an EXR's version field


def _require_whole_exr(content: bytes) -> None:
    """FFmpeg leaves the blocks that are missing black, and says nothing. So see that the last block is all there."""
    (flags,), place = struct.unpack_from("<I", content, 4), 8
    while True:  # over the headers, each of which ends with a zero
        while content[place]:  # An attribute is a name, a type, a size, and that many bytes.
            place = content.index(0, content.index(0, place) + 1) + 1
            place += 4 + struct.unpack_from("<I", content, place)[0]
        place += 1
        if not flags & _MULTI_PART or not content[place]:
            break
    place += bool(flags & _MULTI_PART)
    # The table of the blocks' offsets ends where the first block begins. A writer that was stopped leaves zeros in it.
    first, last = len(content), 0
    while place < first:
        (offset,), place = struct.unpack_from("<Q", content, place), place + 8
        first, last = min(first, offset), max(last, offset)
    size_place = last + (4 if flags & _MULTI_PART else 0) + (16 if flags & _TILED else 4)
    if not first or size_place + 4 + int.from_bytes(content[size_place : size_place + 4], "little") > len(content):
        raise EOFError("its pixels run past its end")


def decode(content: bytes, codec: str) -> Array:
    """An EXR gives linear light, as float32."""
    if codec == "exr":
        _require_whole_exr(content)
    decoder: Any = av.CodecContext.create(codec, "r")
    decoder.options, decoder.thread_count = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}, 1
    try:
        (frame,) = decoder.decode(av.Packet(content))
        return np.ascontiguousarray(rgb(frame))
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None
