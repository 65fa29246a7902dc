"""Reads TIFF through tifffile, which gives samples as they are stored, and turns those into grey or RGB."""

from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

from pycudaops.core.elements import Array
from pycudaops.files.refusals import RAW, UnreadableFormat, require_size

_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG)  # Their decoder gives RGB for YCbCr.
_PILLOW_MODES = {PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}


def _main_page(tiff: Any) -> Any:
    """Return the first page that is no thumbnail."""
    first = tiff.pages.first
    family = [first, *(first.pages or ())]
    if first.is_dng or any(page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW) for page in family):
        raise UnreadableFormat(RAW)
    return next((page for pages in (family, tiff.pages) for page in pages if not page.is_reduced), first)


def _samples(page: Any, file_size: int) -> Array:
    """Return (H, W, samples)."""
    require_size(page.imagewidth, page.imagelength, page.samplesperpixel * page.imagedepth)
    if any(start + size > file_size for start, size in zip(page.dataoffsets, page.databytecounts, strict=True)):
        raise EOFError("its pixels run past its end")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise UnreadableFormat(f"a TIFF with the compression {getattr(page.compression, 'name', page.compression)}")
    planes = page.asarray(squeeze=False)[:, 0]
    if planes.dtype.kind == "c":
        raise UnreadableFormat("a TIFF of complex numbers")
    return np.asarray(planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1))


def _colours(page: Any, samples: Array) -> Array:
    kind = page.photometric
    if kind == PHOTOMETRIC.PALETTE:
        return np.asarray(page.colormap.T[samples[..., 0].astype(np.intp)] >> 8 * (page.colormap.max() > 255)).astype(
            np.uint8
        )
    if samples.dtype.kind in "bu" and np.ndim(page.bitspersample) == 0 and page.bitspersample < 8 * samples.itemsize:
        samples = (samples * (255 / (2**page.bitspersample - 1))).astype(np.float32)  # The file says what white is.
        white = 255
    else:
        white = np.iinfo(samples.dtype).max if samples.dtype.kind == "u" else -1 if samples.dtype.kind == "i" else 1

    if kind == PHOTOMETRIC.MINISBLACK:
        return samples[..., 0]
    if kind == PHOTOMETRIC.MINISWHITE:
        return white - samples[..., 0]
    if kind == PHOTOMETRIC.RGB or (kind == PHOTOMETRIC.YCBCR and page.compression in _JPEG):
        return samples[..., :3]
    if kind == PHOTOMETRIC.SEPARATED and samples.shape[2] >= 4:
        light = (white - samples[..., :4]) / np.float32(white)
        return np.asarray(np.rint(255 * light[..., :3] * light[..., 3:]), np.uint8)
    if kind in _PILLOW_MODES and samples.dtype == np.uint8 and samples.shape[2] >= 3:
        image = Image.frombytes(_PILLOW_MODES[kind], samples.shape[1::-1], samples[..., :3].tobytes())
        return np.asarray(image.convert("RGB"))
    raise UnreadableFormat(f"a TIFF of {samples.dtype} in the colour space {getattr(kind, 'name', kind)}")


def read(file: IO[bytes]) -> tuple[Array, int]:
    """Return the pixels as they are stored, and their EXIF orientation."""
    with tifffile.TiffFile(file, name="image") as tiff:
        page = _main_page(tiff)
        return _colours(page, _samples(page, tiff.filehandle.size)), int(page.tags.valueof("Orientation", 1))
