"""Reads TIFF through tifffile, which gives samples as they are stored, and turns those into grey or RGB."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from math import prod
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC

from pycudaops.core.elements import Array
from pycudaops.files.refusals import RAW, NotOneImage, UnreadableFormat, require_size

_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG)  # Their decoder gives RGB for YCbCr.
_PILLOW_MODES = {PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}
_WITHIN_A_PAGE = "YXS"  # tifffile's letters for the rows, the columns and the samples


def _is_small_copy(page: Any, largest: Any) -> bool:
    """Whether it is a thumbnail or a level of a pyramid. Not every writer marks those."""
    shrinking = largest.imagewidth / max(page.imagewidth, 1)
    keeps_shape = abs(largest.imagelength / shrinking - page.imagelength) <= 2
    return bool(page.is_reduced or page.is_mask or (shrinking > 1.9 and keeps_shape))


def _full_pages(tiff: Any) -> list[Any]:
    first = tiff.pages.first
    family = [first, *(first.pages or ())]
    if first.is_dng or any(page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW) for page in family):
        raise UnreadableFormat(RAW)
    pages = [*family, *tiff.pages[1:]]
    largest = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    return [page for page in pages if not _is_small_copy(page, largest)] or [largest]


def _samples(page: Any, depth: int, file_size: int) -> Array:
    """Return (H, W, samples). A page may be a volume, of which `depth` picks a slice."""
    require_size(page.imagewidth, page.imagelength, page.samplesperpixel * page.imagedepth)
    if any(start + size > file_size for start, size in zip(page.dataoffsets, page.databytecounts, strict=True)):
        raise EOFError("its pixels run past its end")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise UnreadableFormat(f"a TIFF with the compression {getattr(page.compression, 'name', page.compression)}")
    planes = page.asarray(squeeze=False)[:, depth]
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


def _described_images(page: Any) -> int:
    """Return how many images ImageJ or tifffile says that the file holds."""
    if (page.shaped_description or "").startswith("{"):
        return int(prod(json.loads(page.shaped_description)["shape"]) // page.size)
    return int((page.parent.imagej_metadata or {}).get("images", 1))


class TiffStack:
    """The images of an open TIFF, without its thumbnails and the lower levels of its pyramids."""

    def __init__(self, tiff: Any) -> None:
        self._tiff, pages = tiff, _full_pages(tiff)
        # Each image is a page, a slice of that page if it is a volume, and how many bytes further on its pixels are.
        self._images = [(page, depth, 0) for page in pages for depth in range(page.imagedepth)]
        tiff.filehandle.seek(tiff.pages.next_page_offset)
        self.is_cut_short = any(tiff.filehandle.read(tiff.tiff.offsetsize))  # The last page links to no other.
        # ImageJ writes a large stack as one page, with the other images' pixels straight after the first one's.
        if len(self._images) == 1 and (page := pages[0]).is_final:
            described = _described_images(page)
            held = (tiff.filehandle.size - page.dataoffsets[0]) // page.nbytes
            if min(described, held) > 1:
                self._images = [(page, 0, i * page.nbytes) for i in range(min(described, held))]
                self.is_cut_short = held < described
        self.count = len(self._images)

    def require_one_image(self) -> None:
        if self.count > 1:
            raise NotOneImage(f"a TIFF of {self.count} pages")
        if self.is_cut_short:
            raise EOFError("it has lost the pages after its first")

    def require_sequence(self) -> None:
        """Refuse a hyperstack, whose neighbouring pages are channels or slices of one moment."""
        series = self._tiff.series[0]
        sizes = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in _WITHIN_A_PAGE}
        if len(sizes) > 1:
            axes = " by ".join(f"{size} ({tifffile.TIFF.AXES_NAMES[axis]})" for axis, size in sizes.items())
            raise UnreadableFormat(f"a TIFF whose pages are {axes}, and so no single sequence")

    def read(self, index: int) -> tuple[Array, int]:
        """Return the pixels as they are stored, and their EXIF orientation."""
        page, depth, shift = self._images[index]
        if shift:
            page = copy(page)
            page.dataoffsets = tuple(offset + shift for offset in page.dataoffsets)
        samples = _samples(page, depth, self._tiff.filehandle.size)
        return _colours(page, samples), int(page.tags.valueof("Orientation", 1))


@contextmanager
def opened(file: IO[bytes]) -> Iterator[TiffStack]:
    # Unless told not to, tifffile takes short cuts through some microscopes' stacks, and gives pages without tags.
    with tifffile.TiffFile(file, name="image", is_lsm=False, is_scanimage=False) as tiff:
        yield TiffStack(tiff)
