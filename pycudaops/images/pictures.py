"""Images in memory: what is accepted, and the form that the matcher works on."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pycudaops.core.elements import Array, is_float
from pycudaops.core.errors import arguments_of
from pycudaops.images.brightness import WHITE, brightness_of
from pycudaops.runtime.arrays import on_device, view

MAX_PIXELS = 100_000_000

_FURTHEST = 16 * WHITE  # Stray pixels are held within this many levels of the range, where no sum overflows.
_SLAB_ELEMENTS = 2**16  # converted at once, so that they stay in the cache


class Picture(NamedTuple):
    """Its levels are `pixels * gain + lift`. The kernels apply the gain, so that bytes can be uploaded as they are."""

    pixels: Array  # (H, W, C), uint8 or float32
    gain: float
    lift: float

    @property
    def levels(self) -> Array:
        return colours(self.pixels) * np.float32(self.gain) + np.float32(self.lift)


def pixels_of(image: Image.Image) -> Array:
    """Return a Pillow image as grey or RGB. Its own conversion would clip 16-bit and floating levels."""
    if image.mode.startswith("I") or image.mode in ("L", "RGB", "F"):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.mode == "P" else "RGB"))[..., :3]


def _as_array(name: str, image: Any) -> Array:
    if isinstance(image, Image.Image):
        return pixels_of(image)
    if isinstance(image, np.ndarray):
        return np.asarray(image)
    if on_device(image):
        raise TypeError(f"{name} is on a device, but must be on the host. Copy it, for example with .get() or .cpu()")
    if not hasattr(image, "__dlpack__"):
        raise TypeError(f"{name} is a {type(image).__name__}, but must be a NumPy array, a PIL image or a CPU tensor")
    return np.asarray(view(image, name).data)


def checked(owner: str, name: str, image: Any) -> Array:
    """Return a caller's image as (H, W, C), without reading its pixels."""
    with arguments_of(owner):
        array = _as_array(name, image)
        if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
            is_planar = array.ndim == 3 and len(array) <= 4 and array.size
            remedy = f". Move the channels last, with np.moveaxis({name}, 0, -1)" if is_planar else ""
            raise ValueError(f"{name} has shape {array.shape}, but must be (H, W) or (H, W, 1 to 4 channels){remedy}")
        if array.shape[0] * array.shape[1] > MAX_PIXELS:
            raise ValueError(f"{name} has shape {array.shape}, but must have at most 100 megapixels")
        if array.dtype.kind not in "biuf" and not is_float(array.dtype):
            raise TypeError(f"{name} has type {array.dtype}, but must hold integers or real numbers")
    return np.atleast_3d(array)


def colours(image: Array) -> Array:
    """Return the grey or RGB channels of (..., C). Any other is alpha."""
    return image[..., : 3 if image.shape[-1] >= 3 else 1]


def require_finite(name: str, values: Array) -> None:
    if values.dtype.kind not in "biu" and not np.isfinite(values).all():
        fault = "NaN" if np.isnan(values).any() else "an infinity"
        raise ValueError(f"{name} holds {fault}, but must be finite. Fill those pixels in")


def prepare(owner: str, name: str, image: Any) -> Picture:
    values = colours(array := checked(owner, name, image))
    require_finite(f"{owner}: {name}", values)
    zero, unit, gain, lift = brightness_of(values)
    if values.dtype == np.uint8:
        return Picture(array, gain, lift)
    pixels, rows = np.empty(values.shape, np.float32), max(_SLAB_ELEMENTS // values[0].size, 1)
    with np.errstate(over="ignore"):
        for top in range(0, len(values), rows):
            slab = (values[top : top + rows].astype(np.float64) - zero) / unit
            pixels[top : top + rows] = slab.clip((-_FURTHEST - lift) / gain, (_FURTHEST - lift) / gain, out=slab)
    return Picture(pixels, gain, lift)


def is_blank(image: Array) -> bool:
    """Whether every pixel has one colour. A few usually show that they have not."""
    values = colours(np.atleast_3d(image))
    return all((some == values[0, 0]).all() for some in (values[::61, ::61], values))


def grey(image: Array) -> Array:
    if image.shape[2] < 3:
        return image[..., 0].astype(np.float32)
    return np.asarray((image[..., 0].astype(np.float32) + image[..., 1] + image[..., 2]) / 3)
