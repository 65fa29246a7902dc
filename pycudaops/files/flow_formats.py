"""Flow files: Middlebury's `.flo`, KITTI's 16-bit `.png`, FlyingThings3D's `.pfm`, and NumPy's `.npy`."""

import io
import os
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pycudaops.core.elements import Array
from pycudaops.core.errors import arguments_of
from pycudaops.files import outputs
from pycudaops.files.refusals import undecodable
from pycudaops.images.flow_fields import UNKNOWN_ABOVE, checked_flow
from pycudaops.images.pictures import MAX_PIXELS

_FLO_HEADER, _FLO_TAG, _FLO_UNKNOWN = struct.Struct("<4s2i"), b"PIEH", 1e10
_PNG_HEADER, _PNG_START = struct.Struct(">16s2I2B"), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_COLOUR_TYPES = 2, 6  # RGB and RGBA
_MOST_DEFLATION = 1032
_KITTI_ZERO, _KITTI_STEPS = 32768, 64
_PFM_HEADER = re.compile(rb"PF\s+(\d{1,9})\s+(\d{1,9})\s+(-?)[\d.]+(?:[eE][-+]?\d+)?[ \r]*\n")


def _with_unknown(flow: Array, mark: float) -> Array:
    """Return `flow` with `mark` for u and v wherever either is unknown. Usually none is, and nothing is copied."""
    if -UNKNOWN_ABOVE <= flow.min() <= flow.max() <= UNKNOWN_ABOVE:
        return flow
    return np.where((np.abs(flow) <= UNKNOWN_ABOVE).all(axis=2, keepdims=True), flow, np.float32(mark))


def _require_room(width: int, height: int, needed: float, file: BinaryIO) -> None:
    """Call it before the size that a header claims is allocated."""
    if min(width, height) < 1 or needed > os.fstat(file.fileno()).st_size:
        raise ValueError(f"it claims {width} x {height} pixels, which it does not hold")
    if width * height > MAX_PIXELS:
        raise ValueError("it has more than 100 megapixels")


def _read_floats(file: BinaryIO, dtype: str, width: int, height: int, channels: int) -> Array:
    """Read the rest of the file, which must be exactly these pixels."""
    count = width * height * channels
    _require_room(width, height, file.tell() + 4 * count, file)
    values = np.fromfile(file, dtype, count).reshape(height, width, channels)
    if file.read(1):
        raise ValueError(f"it is longer than its {width} x {height} pixels")
    return values


def _encode_flo(flow: Array) -> outputs.Content:
    header = _FLO_HEADER.pack(_FLO_TAG, flow.shape[1], flow.shape[0])
    return header, np.ascontiguousarray(_with_unknown(flow, _FLO_UNKNOWN), "<f4").data


def _decode_flo(file: BinaryIO) -> Array:
    tag, width, height = _FLO_HEADER.unpack(file.read(_FLO_HEADER.size).ljust(_FLO_HEADER.size, b"\0"))
    if tag != _FLO_TAG:
        raise ValueError("it does not begin with PIEH")
    return _read_floats(file, "<f4", width, height, channels=2)


def _encode_kitti(flow: Array) -> outputs.Content:
    import imagecodecs  # Pillow cannot write 16-bit colour.

    flow = _with_unknown(flow, np.nan)
    steps = np.rint(flow * _KITTI_STEPS) + _KITTI_ZERO
    fits = ((steps >= 0) & (steps <= np.iinfo(np.uint16).max)).all(axis=2, keepdims=True)
    if too_far := np.count_nonzero(~fits & ~np.isnan(flow[..., :1])):
        raise ValueError(f"{too_far} pixels move past the 512 px that KITTI's .png holds. Write .flo, .pfm or .npy")
    stored = np.concatenate([np.where(fits, steps, 0), fits], axis=2, dtype=np.uint16, casting="unsafe")
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(stored), level=1))


def _decode_kitti(file: BinaryIO) -> Array:
    import imagecodecs

    start, width, height, bits, colour_type = _PNG_HEADER.unpack(file.read(_PNG_HEADER.size).ljust(_PNG_HEADER.size))
    if start != _PNG_START or bits != 16 or colour_type not in _PNG_COLOUR_TYPES:
        raise ValueError("it is not a 16-bit RGB PNG, as KITTI's are")
    _require_room(width, height, 6 * width * height / _MOST_DEFLATION, file)
    file.seek(0)
    stored = imagecodecs.png_decode(file.read())
    return np.where(stored[..., 2:3] > 0, (stored[..., :2].astype(np.float32) - _KITTI_ZERO) / _KITTI_STEPS, np.nan)


def _encode_pfm(flow: Array) -> outputs.Content:
    """It is a colour image of u, v and zero, with its bottom row first. A negative scale means little-endian."""
    height, width, _ = flow.shape
    stored = np.zeros((height, width, 3), "<f4")
    stored[::-1, :, :2] = _with_unknown(flow, np.nan)
    return b"PF\n%d %d\n-1.0\n" % (width, height), stored.data


def _decode_pfm(file: BinaryIO) -> Array:
    """Pillow reads only grey PFM, and FFmpeg would divide the values by the scale, which FlyingThings3D ignores."""
    if not (header := _PFM_HEADER.match(file.read(256))):
        raise ValueError("it does not begin as a PFM of three channels does")
    width, height, dtype = int(header[1]), int(header[2]), "<f4" if header[3] else ">f4"
    file.seek(header.end())
    return np.array(_read_floats(file, dtype, width, height, channels=3)[::-1, :, :2], np.float32, order="C")


def _encode_npy(flow: Array) -> outputs.Content:
    stored = np.ascontiguousarray(_with_unknown(flow, np.nan))
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), np.lib.format.header_data_from_array_1_0(stored))
    return header.getvalue(), stored.data


def _decode_npy(file: BinaryIO) -> Array:
    mapped = np.lib.format.open_memmap(file.name, "r")  # It checks the size, and opens no pickle.
    if mapped.size > 2 * MAX_PIXELS:
        raise ValueError("it has more than 100 megapixels")
    return np.array(checked_flow(mapped), order="C")


class _Format(NamedTuple):
    encode: Callable[[Array], outputs.Content]
    decode: Callable[[BinaryIO], Array]


FORMATS = {
    ".flo": _Format(_encode_flo, _decode_flo),
    ".png": _Format(_encode_kitti, _decode_kitti),
    ".pfm": _Format(_encode_pfm, _decode_pfm),
    ".npy": _Format(_encode_npy, _decode_npy),
}


def format_of(path: Path) -> _Format:
    return FORMATS[outputs.known_suffix(path, FORMATS)]


def read_flow(path: str | os.PathLike[str]) -> Array:
    """Return the float32 (H, W, 2) flow in a `.flo`, KITTI `.png`, `.pfm` or `.npy` file, with NaN where it is unknown.

    A missing or damaged file raises `ValueError`.
    """
    decode = format_of(Path(path)).decode
    try:
        with open(path, "rb") as file:
            return _with_unknown(decode(file), np.nan)
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise errors of every type on damaged files.
        raise undecodable(os.fspath(path), error, verdict="is damaged, or is no flow file") from None


def write_flow(path: str | os.PathLike[str], flow: ArrayLike) -> None:
    """Write (H, W, 2) flow in the format of the suffix, whole or not at all. NaN is written as unknown.

    A motion that the format cannot hold raises `ValueError`.
    """
    target = Path(path)
    with arguments_of("write_flow"):
        outputs.check(target)
        outputs.write({target: format_of(target).encode(checked_flow(flow))})
