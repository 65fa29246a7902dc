"""Takes the frames that FFmpeg decodes to RGB arrays, cropped and turned as it shows them."""

import re
import threading
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.extras import needs_extra

with needs_extra("video", "A video"):
    import av
    from av.sidedata.sidedata import SideDataContainer
    from av.video.reformatter import VideoReformatter

# The values of AVColorSpace that FFmpeg cannot convert to RGB.
_UNUSUAL_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 with constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived with constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_PLANAR_FLOATS = re.compile(r"(gbra?p|gray)f(16|32)le")

_this_thread = threading.local()


def _floats(frame: Any) -> Array:
    """FFmpeg's conversions clip at 1, and a render's light goes far above that. So the planes are taken as they are."""
    dtype = np.dtype(f"<f{frame.format.components[0].bits // 8}")
    planes = [np.frombuffer(plane, dtype).reshape(frame.height, -1)[:, : frame.width] for plane in frame.planes]
    order = (0, 0, 0) if len(planes) == 1 else (2, 0, 1)  # The planes are green, blue and red.
    return np.stack([planes[i] for i in order], axis=2, dtype=np.float32)


def rgb(frame: Any) -> Array:
    """Return 16 bits if the frame has more than 8."""
    if _PLANAR_FLOATS.fullmatch(frame.format.name):
        return _floats(frame)
    if not hasattr(_this_thread, "reformatter"):  # Setting one up takes as long as converting a frame.
        _this_thread.reformatter = VideoReformatter()
    # The packed format rgb48le gets wrong colours from 4:2:0 of odd width, and the planar one does not.
    is_deep = any(component.bits > 8 for component in frame.format.components)
    converted = _this_thread.reformatter.reformat(frame, format="gbrp16le" if is_deep else "rgb24", threads=1)
    return np.asarray(converted.to_ndarray())


class Framing(NamedTuple):
    """What is done to every frame of a clip, in this order."""

    crop: tuple[int, ...] = (0, 0, 0, 0)  # pixels off the left, right, top and bottom
    is_transposed: bool = False
    reversed_axes: tuple[int, ...] = ()

    def pixels(self, frame: Any, name: Path) -> Array:
        try:
            pixels = rgb(frame)
        except av.FFmpegError:
            matrix = _UNUSUAL_MATRICES.get(frame.colorspace)
            cause = f"the colour matrix {matrix}" if matrix else f"the pixel format {frame.format.name}"
            raise ValueError(f"{name} has {cause}, which FFmpeg cannot convert to RGB. Save it as BT.709") from None
        left, right, top, bottom = self.crop
        pixels = pixels[top : frame.height - bottom, left : frame.width - right]
        return np.ascontiguousarray(
            np.flip(pixels.swapaxes(0, 1) if self.is_transposed else pixels, self.reversed_axes)
        )


def _container_crop(description: str, frame: Any) -> tuple[int, ...]:
    """PyAV has no call for a stream's side data, so the crop is read from FFmpeg's description of the stream."""
    if not (found := re.search(r"(?i)^ +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", description, re.MULTILINE)):
        return Framing().crop
    left, right, top, bottom = map(int, found.groups())
    crop = []
    for before, after, side, chroma_side in (
        (left, right, frame.width, frame.format.chroma_width),
        (top, bottom, frame.height, frame.format.chroma_height),
    ):
        # FFmpeg rounds a crop's start and size down to whole samples of chroma.
        unit = 16 // chroma_side(16)
        start, size = before // unit * unit, (side - before - after) // unit * unit
        crop += [start, side - start - size]
    return tuple(crop)


def framing_of(first_frame: Any, description: str) -> Framing:
    """A turn in an SEI message comes with only one frame, so the first frame's holds for the clip."""
    crop = _container_crop(description, first_frame)
    # `frame.side_data` would keep a new container that refers to the frame, and leave both to the cycle collector.
    if not (matrix := SideDataContainer(first_frame).get("DISPLAYMATRIX")):  # type: ignore[call-arg]
        return Framing(crop)
    # The stored (x, y) is shown at (x * xx + y * yx, x * xy + y * yy).
    (xx, xy), (yx, yy) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    is_transposed = abs(xy) > abs(xx)
    down, across = (xy, yx) if is_transposed else (yy, xx)
    return Framing(crop, is_transposed, tuple(axis for axis, sign in enumerate((down, across)) if sign < 0))


def checksum(frame: Any) -> int:
    """The raw encoder packs the samples of any format, without the padding of the rows, which holds anything."""
    packer = av.CodecContext.create("rawvideo", "w")
    packer.width, packer.height, packer.pix_fmt = frame.width, frame.height, frame.format.name
    return zlib.crc32(packer.encode(frame)[0])
