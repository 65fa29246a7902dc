"""The one rule that takes an image of any type and range to grey levels, on the scale of 0 to 255.

A type says little about a range: 12-bit cameras save 16-bit files, and arrays get normalised. So the range is read from
percentiles, which a few stray pixels cannot move. A picture that fills enough of a customary range keeps its
levels, and any other is stretched until it fills about half.

cuda/flow/levels.cu has its twin for images on a device.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pycudaops.core.elements import Array, DType

WHITE = 255

SAMPLES = 2048
DENSE_SAMPLES = 65536  # where those find only a flat ground
GOLDEN_STEP = 2654435769  # of 2^32. Steps of the golden ratio spread evenly, and keep in step with no pattern.
TAIL = SAMPLES // 100  # at each end, which lie outside the range
ENOUGH = 0.4  # of a customary range
FILL = 0.6  # for the faintest pictures. It falls to ENOUGH, so that the gain never jumps between like frames.
OVERSHOOT = 0.25  # of a customary range, at each end, as resampling and sharpening give
MOST_GAIN = 8  # levels for each of the picture's own steps. More would make texture of a black frame's blotches.
NOISE = 0.2  # Neighbours differ by this share of the range in pure noise, and by under half of it in photographs.
FINEST_GAIN = 4096  # Beyond this, float32 would lose the picture beside its offset.


class Brightness(NamedTuple):
    """A value x has the level `(x - zero) / unit * gain + lift`.

    The first part is exact, and gives the same numbers for every lossless form of a picture. The second is the stretch.
    """

    zero: float = 0
    unit: float = 1
    gain: float = 1
    lift: float = 0


@lru_cache(maxsize=16)
def _sampled_pixels(count: int, samples: int = SAMPLES) -> Array:
    return np.sort(np.arange(samples) * GOLDEN_STEP % 2**32 * count >> 32)


def _pixels_at(colours: Array, places: Array) -> Array:
    if colours.flags.c_contiguous:  # This is several times as fast, but would copy any other array.
        return colours.reshape(-1, colours.shape[2]).take(places, axis=0)
    return np.asarray(colours[np.divmod(places, colours.shape[1])])


def _range(pixels: Array, tail: int) -> tuple[float, float]:
    """Return the least and greatest grey values of (n, 1 or 3) pixels, but for `tail` at each end."""
    is_small = pixels.dtype.kind in "biu" and pixels.itemsize <= 2  # Narrow sums sort faster.
    first, *others = pixels.T.astype(np.int32 if is_small else np.float64, order="C")
    sums = np.sort(sum(others, first))
    return float(sums[tail]) / pixels.shape[1], float(sums[-1 - tail]) / pixels.shape[1]


def whites_of(dtype: DType) -> tuple[int, int, int]:
    """Return the customary values of white, in the order in which they are tried."""
    return (WHITE, 65535, np.iinfo(dtype).max) if dtype.kind in "iu" else (1, WHITE, 65535)


def _centred(low: float, spread: float) -> Brightness:
    width = spread / FILL or WHITE
    return Brightness(zero=low - (width - spread) / 2, unit=width / WHITE)


def brightness_of(colours: Array) -> Brightness:
    """`colours` is (H, W, 1 or 3), with finite values of any real type."""
    count = colours.shape[0] * colours.shape[1]
    sample = _pixels_at(colours, places := _sampled_pixels(count))
    low, high = _range(sample, TAIL)
    if is_sparse := low == high:  # It is a small thing on a flat ground, so the thing has to be looked for.
        low, high = _range(_pixels_at(colours, _sampled_pixels(count, DENSE_SAMPLES)), tail=0)
    fitting = (
        white for white in whites_of(colours.dtype) if -OVERSHOOT <= low / white <= high / white <= 1 + OVERSHOOT
    )
    spread, white = high - low, next(fitting, None)
    if white is None:
        return _centred(low, spread)
    unit, filled = white / WHITE, spread / white
    if not 0 < filled < ENOUGH:
        return Brightness(unit=unit)

    values = sample.astype(np.float64)
    steps = np.diff(np.sort(values[:, values.shape[1] // 2]))
    step = float(steps[steps > 0].min(initial=unit))
    roughness = np.abs(sum((values - _pixels_at(colours, np.maximum(places - 1, 0))).T)).mean() / values.shape[1]
    if not is_sparse and roughness > NOISE * spread:  # Noise gets a level for each step, as it has in 8 bits.
        most = unit / step if colours.dtype.kind in "iu" else 1
    else:
        most = MOST_GAIN * unit / step
    gain = min(float(np.interp(filled, (0, ENOUGH), (FILL, ENOUGH))) / filled, most)
    if gain > FINEST_GAIN:
        return _centred(low, spread)
    # A dark picture grows from black. A pale one is moved down, to stay below white.
    lift = min(0, WHITE - high / unit * gain) + max(0, -low / unit * gain)
    return Brightness(unit=unit, gain=float(np.float32(gain)), lift=lift)
