"""Pairs of images whose motion is known."""

import numpy as np
from PIL import Image

from pycudaops.core.elements import Array


def moved_pair(width: int, height: int, motion: tuple[int, int]) -> tuple[Array, Array]:
    """Return two crops of one smooth, random RGB picture. Pixel (x, y) of the first is at (x, y) + `motion`."""
    (u, v), rng = motion, np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8))
    picture = np.asarray(noise.resize((width + u, height + v), Image.Resampling.BICUBIC))
    return picture[v:, u:].copy(), picture[:height, :width].copy()


def motorcycle() -> tuple[Array, Array, Array]:
    """Return scikit-image's stereo pair, from Middlebury 2014, and its ground truth. This needs scikit-image."""
    import skimage.data

    a, b, disparity = skimage.data.stereo_motorcycle()
    truth = np.stack([-disparity, np.zeros_like(disparity)], axis=-1)
    truth[~(np.isfinite(disparity) & (disparity <= np.arange(a.shape[1])))] = np.nan
    return a, b, truth
