"""Images as NumPy arrays: what is accepted, and the two forms that the matcher works on."""

from typing import Any

import numpy as np

from pycudaops.core.elements import Array, is_float

MAX_PIXELS = 100_000_000


def prepare(owner: str, name: str, image: Any) -> Array:
    """Return (H, W, C) on the scale of 0 to 255, as uint8 or else float32. Channels past the grey or RGB are alpha."""
    if not isinstance(image, np.ndarray):
        raise TypeError(f"{owner}: {name} is a {type(image).__name__}, but must be a NumPy array")
    if image.ndim not in (2, 3) or image.shape[2:] > (4,) or not image.size:
        raise ValueError(f"{owner}: {name} has shape {image.shape}, but must be (H, W) or (H, W, 1 to 4 channels)")
    if image.shape[0] * image.shape[1] > MAX_PIXELS:
        raise ValueError(f"{owner}: {name} has shape {image.shape}, but must have at most 100 megapixels")
    if image.dtype.kind not in "biuf" and not is_float(image.dtype):
        raise TypeError(f"{owner}: {name} has type {image.dtype}, but must hold integers or real numbers")
    if image.dtype == np.uint8:
        return np.atleast_3d(image)
    levels = colours(np.atleast_3d(image))
    if image.dtype.kind == "u" and image.itemsize == 2:
        return levels / 257
    least, most = levels.min(), levels.max()
    if not -255 <= least <= most <= 510:  # Resampling overshoots, so the range is not exact.
        raise ValueError(f"{owner}: {name} runs from {least} to {most}, but must be uint16, or from 0 to 1 or 255")
    return levels * 255 if most <= 2 and image.dtype.kind not in "iu" else levels


def is_blank(image: Array) -> bool:
    """Whether every pixel is the same."""
    return bool((image == image[:1]).all() and (image[0] == image[0, :1]).all())


def colours(image: Array) -> Array:
    """Return the grey or RGB channels, as float32."""
    return image[..., : 3 if image.shape[2] >= 3 else 1].astype(np.float32)


def grey(image: Array) -> Array:
    if image.shape[2] < 3:
        return image[..., 0].astype(np.float32)
    return np.asarray((image[..., 0].astype(np.float32) + image[..., 1] + image[..., 2]) / 3)
