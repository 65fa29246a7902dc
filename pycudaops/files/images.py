"""Reads images as people save them."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pycudaops.core.elements import Array
from pycudaops.matching import images

_FORMATS = ("PNG", "JPEG", "TIFF", "PPM", "BMP", "WEBP", "GIF")


def _pixels(image: Image.Image) -> Array:
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit levels to white.
        return np.asarray(image).clip(0, 65535).astype(np.uint16)
    return np.asarray(image if image.mode in ("L", "RGB", "F") else image.convert("RGB"))


def _scaled_netpbm(image: Any) -> Array:
    """Read a binary PPM or PGM whose white is not 255. Pillow gives the same levels, but takes a second a frame."""
    (_, _, offset, (_, white)), shape = image.tile[0], (image.height, image.width, len(image.getbands()))
    stored, wanted = np.dtype(">u2" if white > 255 else "u1"), np.uint16 if image.mode == "I" else np.uint8
    image.fp.seek(offset)
    levels = np.frombuffer(image.fp.read(prod(shape) * stored.itemsize), stored, prod(shape)).reshape(shape)
    scaled: Array = np.rint(np.minimum(np.arange(65536) / white, 1) * np.iinfo(wanted).max).astype(wanted)
    return scaled.take(levels)


def read_image(path: Path) -> Array:
    """Return the picture the right way up, or raise `ValueError` with one line."""
    too_large = ValueError(f"{path} has more than 100 megapixels. Shrink or crop it")
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height <= images.MAX_PIXELS:
                if image.tile and image.tile[0][0] == "ppm":
                    return _scaled_netpbm(image)
                return _pixels(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise ValueError(f"{path} is not an image, or is cut short. Give a PNG, JPEG, TIFF, PPM or PGM file") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        if reason := getattr(error, "strerror", None):
            raise ValueError(f"{path} cannot be read ({reason}). Check its name and permissions") from None
        raise ValueError(f"{path} is cut short or damaged ({error}). Save or copy it again") from None
    raise too_large
