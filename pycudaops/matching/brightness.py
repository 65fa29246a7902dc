"""The one rule that takes an image of any type and range to grey levels, on the scale of 0 to 255.

A type says little about a range: 12-bit cameras save 16-bit files, and arrays get normalised. So the range is read from
percentiles, which a few stray pixels cannot move. A picture that fills enough of a customary range keeps its
levels, and any other is stretched until it fills about half.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pycudaops.core.elements import Array, DType

WHITE = 255

_SAMPLES = 2048
_TAIL = 0.01  # the share of pixels at each end that lies outside the range
_ENOUGH = 0.4  # of a customary range
_FILL = 0.6  # for the faintest pictures. It falls to _ENOUGH, so that the gain never jumps between like frames.
_OVERSHOOT = 0.25  # of a customary range, at each end, as resampling and sharpening give
_MOST_GAIN = 8  # levels for each of the picture's own steps. More would make texture of a black frame's blotches.
_NOISE = 0.2  # Neighbours differ by this share of the range in pure noise, and by under half of it in photographs.
_FINEST_GAIN = 4096  # Beyond this, float32 would lose the picture beside its offset.


class Brightness(NamedTuple):
    """A value x has the level `(x - zero) / unit * gain + lift`.

    The first part is exact, and gives the same numbers for every lossless form of a picture. The second is the stretch.
    """

    zero: float = 0
    unit: float = 1
    gain: float = 1
    lift: float = 0


@lru_cache(maxsize=16)
def _sampled_pixels(count: int) -> Array:
    """Steps of the golden ratio spread evenly, and keep in step with no pattern."""
    return np.sort((np.arange(_SAMPLES) * (np.sqrt(5) - 1) / 2 % 1 * count).astype(np.intp))


def _pixels_at(colours: Array, places: Array) -> Array:
    if colours.flags.c_contiguous:  # This is several times as fast, but would copy any other array.
        return colours.reshape(-1, colours.shape[2]).take(places, axis=0)
    return np.asarray(colours[np.divmod(places, colours.shape[1])])


def _range(pixels: Array) -> tuple[float, float]:
    """Return the percentiles of the grey values of (n, 1 or 3) pixels."""
    is_small = pixels.dtype.kind in "biu" and pixels.itemsize <= 2  # Narrow sums sort faster.
    first, *others = pixels.T
    sums, tail = np.sort(sum(others, first.astype(np.int32 if is_small else np.float64))), int(_TAIL * len(pixels))
    return float(sums[tail]) / pixels.shape[1], float(sums[-1 - tail]) / pixels.shape[1]


def _customary_white(dtype: DType, low: float, high: float) -> float | None:
    whites = (WHITE, 65535, np.iinfo(dtype).max) if dtype.kind in "iu" else (1, WHITE, 65535)
    return next((white for white in whites if -_OVERSHOOT <= low / white <= high / white <= 1 + _OVERSHOOT), None)


def _centred(low: float, spread: float) -> Brightness:
    width = spread / _FILL or WHITE
    return Brightness(zero=low - (width - spread) / 2, unit=width / WHITE)


def brightness_of(colours: Array) -> Brightness:
    """`colours` is (H, W, 1 or 3), with finite values of any real type."""
    places = _sampled_pixels(colours.shape[0] * colours.shape[1])
    sample = _pixels_at(colours, places)
    low, high = _range(sample)
    if is_sparse := low == high:  # It is a small thing on a flat ground, so the thing has to be looked for.
        thing = colours[(colours != np.sort(sample, axis=0)[_SAMPLES // 2]).any(axis=2)]
        if thing.size:
            darkest, brightest = _range(thing)
            low, high = min(low, darkest), max(high, brightest)
    spread, white = high - low, _customary_white(colours.dtype, low, high)
    if white is None:
        return _centred(low, spread)
    unit, filled = white / WHITE, spread / white
    if not 0 < filled < _ENOUGH:
        return Brightness(unit=unit)

    values = sample.astype(np.float64)
    steps = np.diff(np.sort(values[:, values.shape[1] // 2]))
    step = float(steps[steps > 0].min(initial=unit))
    roughness = np.abs(sum((values - _pixels_at(colours, places - 1)).T)).mean() / values.shape[1]
    if not is_sparse and roughness > _NOISE * spread:  # Noise gets a level for each step, as it has in 8 bits.
        most = unit / step if colours.dtype.kind in "iu" else 1
    else:
        most = _MOST_GAIN * unit / step
    gain = min(float(np.interp(filled, (0, _ENOUGH), (_FILL, _ENOUGH))) / filled, most)
    if gain > _FINEST_GAIN:
        return _centred(low, spread)
    # A dark picture grows from black. A pale one is moved down, to stay below white.
    lift = min(0, WHITE - high / unit * gain) + max(0, -low / unit * gain)
    return Brightness(unit=unit, gain=float(np.float32(gain)), lift=lift)
