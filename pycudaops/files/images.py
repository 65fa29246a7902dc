"""Reads images as people save them. Each format goes to the library that keeps all its bits."""

import io
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from pycudaops.core.elements import Array
from pycudaops.files.refusals import TooLarge, UnreadableFormat, refuse_other_formats, require_size, undecodable
from pycudaops.images.pictures import pixels_of

SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
    *(".bmp", ".webp", ".gif", ".avif", ".jp2", ".j2k", ".qoi", ".tga"),
}
"""What makes a file in a folder an image. A file that is named outright is known by its content."""

_PILLOW_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "WEBP", "GIF", "AVIF", "JPEG2000", "QOI", "TGA")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# For each EXIF orientation: whether the stored picture is transposed, and the axes that are then reversed.
_ORIENTATIONS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


def _scaled_netpbm(image: Any) -> Array:
    """Read a binary PPM or PGM whose white is not 255. Pillow takes a second a frame, and keeps 8 bits of colour."""
    (_, _, offset, (_, white)), shape = image.tile[0], (image.height, image.width, len(image.getbands()))
    stored, wanted = (np.dtype(">u2"), np.uint16) if white > 255 else (np.dtype("u1"), np.uint8)
    image.fp.seek(offset)
    levels = np.frombuffer(image.fp.read(prod(shape) * stored.itemsize), stored, prod(shape)).reshape(shape)
    scaled: Array = np.rint(np.minimum(np.arange(65536) / white, 1) * np.iinfo(wanted).max).astype(wanted)
    return scaled.take(levels)


def _pixels(image: Any, file: IO[bytes]) -> Array:
    decoder, _, _, layout = image.tile[0] if image.tile else (None,) * 4
    if decoder == "ppm":
        return _scaled_netpbm(image)
    if image.format == "JPEG2000" or (image.format == "PNG" and layout in ("RGB;16B", "RGBA;16B", "LA;16B")):
        import imagecodecs  # Pillow would keep the high 8 bits, of which a 12-bit camera fills half.

        file.seek(0)
        return np.asarray((imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode)(file.read()))
    pixels = pixels_of(image)
    return pixels.astype(np.uint16) if image.mode == "I" else pixels


def _read(file: IO[bytes]) -> tuple[Array, Any]:
    """Return the pixels as they are stored, and their EXIF orientation."""
    refuse_other_formats(start := file.read(512))
    file.seek(0)
    if start.startswith(_TIFF_STARTS):
        from pycudaops.files import tiff

        return tiff.read(file)
    with _open_jpeg(file) if start.startswith(b"\xff\xd8\xff") else Image.open(file, formats=_PILLOW_FORMATS) as image:
        require_size(*image.size)
        return _pixels(image, file), image.getexif().get(ExifTags.Base.Orientation)


def _open_jpeg(file: IO[bytes]) -> Image.Image:
    """`Image.open` would hide why a JPEG is refused."""
    try:
        return JpegImagePlugin.JpegImageFile(file)
    except SyntaxError as error:
        if "-bit layers" in str(error):
            raise UnreadableFormat(f"a {str(error).split()[-2]} JPEG") from None
        raise


def read_image(path: Path, upright: bool = True) -> Array:
    """Return the picture, turned as its tag says if `upright`. A bad file raises `ValueError` with one line."""
    remedy = "Give a PNG, JPEG, TIFF, PPM or PGM file"
    try:
        with path.open("rb") as file:
            pixels, orientation = _read(file if file.seekable() else io.BytesIO(file.read()))
    except (TooLarge, Image.DecompressionBombError):
        raise ValueError(f"{path} has more than 100 megapixels. Shrink or crop it") from None
    except UnreadableFormat as kind:
        raise ValueError(f"{path} is {kind}, which cannot be read. {remedy}") from None
    except UnidentifiedImageError:
        raise ValueError(f"{path} is not an image, or is cut short. {remedy}") from None
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise errors of every type on damaged files.
        raise undecodable(path, error, verdict="is cut short or damaged") from None
    if not upright or orientation not in _ORIENTATIONS:
        return pixels
    transposed, reversed_axes = _ORIENTATIONS[orientation]
    return np.ascontiguousarray(np.flip(pixels.swapaxes(0, 1) if transposed else pixels, reversed_axes))
