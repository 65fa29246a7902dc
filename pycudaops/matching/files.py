"""Matching between files: images as people save them, and outputs that appear whole or not at all."""

import io
import os
import struct
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pycudaops.core.elements import Array
from pycudaops.matching import images, picture
from pycudaops.matching.flow import densify
from pycudaops.matching.matcher import Matcher

_FORMATS = ("PNG", "JPEG", "TIFF", "PPM", "BMP", "WEBP", "GIF")


def _pixels(image: Image.Image) -> Array:
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit levels to white.
        return np.asarray(image).clip(0, 65535).astype(np.uint16)
    return np.asarray(image if image.mode in ("L", "RGB", "F") else image.convert("RGB"))


def read_image(path: Path) -> Array:
    """Return the picture the right way up, or raise `ValueError` with one line."""
    too_large = ValueError(f"{path} has more than 100 megapixels. Shrink or crop it")
    try:
        # Pillow warns of large images, transparency and odd tags, none of which matters here.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height <= images.MAX_PIXELS:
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


@dataclass
class Matched:
    a: Array
    b: Array
    matches: Array  # For .npz, with the code of each one's run as a sixth column.
    downscale: int

    @cached_property
    def flow(self) -> Array:
        return densify(self.matches, self.a, self.downscale)


def as_text(matches: Array) -> str:
    """Return DeepMatching's format, whose coordinates count from a picture's corner."""
    corners, scores = np.rint(matches[:, :4] + 0.5).astype(int).tolist(), matches[:, 4].tolist()
    return "".join(
        f"{x1} {y1} {x2} {y2} {score:.6g} 0\n" for (x1, y1, x2, y2), score in zip(corners, scores, strict=True)
    )


def _npz(matched: Matched) -> bytes:
    np.savez(buffer := io.BytesIO(), corres=matched.matches)
    return buffer.getvalue()


def _png(matched: Matched) -> bytes:
    picture.draw(matched.a, matched.b, matched.matches, matched.flow, matched.downscale).save(
        buffer := io.BytesIO(), "PNG"
    )
    return buffer.getvalue()


_ENCODERS: dict[str, Callable[[Matched], bytes]] = {
    ".txt": lambda matched: as_text(matched.matches).encode(),
    ".npz": _npz,
    ".flo": lambda matched: struct.pack("<4s2i", b"PIEH", *matched.flow.shape[1::-1]) + matched.flow.tobytes(),
    ".png": _png,
}


def _check_output(path: Path, inputs: Sequence[Path]) -> None:
    if path.suffix.lower() not in _ENCODERS:
        raise ValueError(f"{path} must end in one of {', '.join(_ENCODERS)}")
    target = os.path.realpath(path)
    if os.path.isdir(target) or not (os.path.isdir(folder := os.path.dirname(target)) and os.access(folder, os.W_OK)):
        raise ValueError(f"{path} cannot be written. Name a file in a folder that exists and that you may write to")
    if target in map(os.path.realpath, inputs):
        raise ValueError(f"{path} is one of the images. Choose another name for the output")


def save(outputs: Sequence[Path], matched: Matched) -> None:
    """Write each file in the format of its suffix. None takes its name until all are whole."""
    with ExitStack() as cleanup:
        drafts = {}
        try:
            for path in outputs:
                target = path.resolve()
                draft = drafts[target] = Path(
                    cleanup.enter_context(tempfile.TemporaryDirectory(dir=target.parent)), "draft"
                )
                draft.write_bytes(_ENCODERS[path.suffix.lower()](matched))
            for path, draft in drafts.items():
                draft.replace(path)
        except OSError as error:
            raise ValueError(f"{path} cannot be written ({error.strerror}). Make room, or choose another") from None


def match_files(matcher: Matcher, a: Path, b: Path, outputs: Sequence[Path]) -> Array:
    """Match two image files, write the outputs, and return the matches. A bad file raises a one-line `ValueError`."""
    for path in outputs:
        _check_output(path, (a, b))
    pair = read_image(a), read_image(b)
    matched = Matched(*pair, matcher._match(*pair, names=(str(a), str(b))), matcher.downscale)
    save(outputs, matched)
    return matched.matches
