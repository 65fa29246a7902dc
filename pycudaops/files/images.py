"""Reads images as people save them. Each format goes to the library that keeps all its bits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from pycudaops.core.elements import Array
from pycudaops.files.refusals import (
    NotOneImage,
    TooLarge,
    UnreadableFormat,
    refuse_other_formats,
    require_size,
    undecodable,
)
from pycudaops.images.pictures import pixels_of

RENDER_SUFFIXES = (".exr", ".dpx")
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
    *(".bmp", ".webp", ".gif", ".avif", ".jp2", ".j2k", ".qoi", ".tga"),
    *RENDER_SUFFIXES,
}
"""What makes a file in a folder an image. A file that is named outright is known by its content."""

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_PILLOW_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "WEBP", "GIF", "AVIF", "JPEG2000", "QOI", "TGA")
_FFMPEG_CODECS = {b"v/1\x01": "exr", b"SDPX": "dpx", b"XPDS": "dpx"}  # by how their files begin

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
    is_plain_jpeg_2000 = image.format == "JPEG2000" and image.mode not in ("CMYK", "P", "PA")
    if is_plain_jpeg_2000 or (image.format == "PNG" and layout in ("RGB;16B", "RGBA;16B", "LA;16B")):
        import imagecodecs  # Pillow would keep the high 8 bits, of which a 12-bit camera fills half.

        file.seek(0)
        return np.asarray((imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode)(file.read()))
    pixels = pixels_of(image)
    return pixels.astype(np.uint16) if image.mode == "I" else pixels


def _read(file: IO[bytes]) -> tuple[Array, Any]:
    """Return the pixels as they are stored, and their EXIF orientation."""
    refuse_other_formats(start := file.read(512))
    file.seek(0)
    if start.startswith(TIFF_STARTS):
        from pycudaops.files import tiff

        with tiff.opened(file) as stack:
            stack.require_one_image()
            return stack.read(0)
    if codec := _FFMPEG_CODECS.get(start[:4]):
        from pycudaops.files import renders

        return renders.decode(file.read(), codec), None
    with _open_jpeg(file) if start.startswith(b"\xff\xd8\xff") else Image.open(file, formats=_PILLOW_FORMATS) as image:
        require_size(*image.size)
        if (count := getattr(image, "n_frames", 1)) > 1:
            raise NotOneImage(f"an animation of {count} frames")
        return _pixels(image, file), image.getexif().get(ExifTags.Base.Orientation)


def _open_jpeg(file: IO[bytes]) -> Image.Image:
    """`Image.open` would hide why a JPEG is refused."""
    try:
        return JpegImagePlugin.JpegImageFile(file)
    except SyntaxError as error:
        if "-bit layers" in str(error):
            raise UnreadableFormat(f"a {str(error).split()[-2]} JPEG") from None
        raise


@contextmanager
def decoding(name: Path | str) -> Iterator[None]:
    """Put this around an image library's work. Whatever a bad file makes it raise becomes a one-line `ValueError`."""
    remedy = "Give a PNG, JPEG, TIFF, PPM or PGM file"
    try:
        yield
    except (TooLarge, Image.DecompressionBombError):
        raise ValueError(f"{name} has more than 100 megapixels. Shrink or crop it") from None
    except UnreadableFormat as kind:
        raise ValueError(f"{name} is {kind}, which cannot be read. {remedy}") from None
    except NotOneImage as kind:
        raise ValueError(
            f"{name} is {kind}, but must be one image. Save the one that you want, or give it alone to `pycudaops flow`"
        ) from None
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not an image, or is cut short. {remedy}") from None
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # Decoders raise errors of every type on damaged files.
        raise undecodable(name, error, verdict="is cut short or damaged") from None


def turned_upright(pixels: Array, orientation: Any) -> Array:
    """Obey an EXIF orientation."""
    if orientation not in _ORIENTATIONS:
        return pixels
    transposed, reversed_axes = _ORIENTATIONS[orientation]
    return np.ascontiguousarray(np.flip(pixels.swapaxes(0, 1) if transposed else pixels, reversed_axes))


def read_image(path: Path, upright: bool = True) -> Array:
    """Return the picture, turned as its tag says if `upright`. A bad file raises `ValueError` with one line."""
    with decoding(path), path.open("rb") as file:
        pixels, orientation = _read(file if file.seekable() else io.BytesIO(file.read()))
    return turned_upright(pixels, orientation) if upright else pixels
