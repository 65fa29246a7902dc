"""Scores matches and flow against a ground truth: (H, W, 2) flow on the first image's grid, NaN where unknown."""

import numpy as np

from pycudaops.core.elements import Array


def _share_within(motion: Array, truth: Array, pixels: float) -> float:
    known = np.isfinite(truth).all(axis=-1)
    return float(np.count_nonzero(np.linalg.norm((motion - truth)[known], axis=-1) <= pixels) / max(known.sum(), 1))


def precision(matches: Array, truth: Array) -> float:
    """Return the share of matches within 10 pixels, among those with ground truth at their `.txt` coordinates."""
    x, y = np.rint(matches[:, :2] + 0.5).astype(int).clip(0, np.subtract(truth.shape[1::-1], 1)).T
    return _share_within(matches[:, 2:4] - matches[:, :2], truth[y, x], 10)


def flow_accuracy(flow: Array, truth: Array) -> tuple[float, float]:
    """Return the shares of the pixels with ground truth that are within 3 pixels of it, and within 10."""
    return _share_within(flow, truth, 3), _share_within(flow, truth, 10)


def motorcycle() -> tuple[Array, Array, Array]:
    """Return scikit-image's stereo pair, from Middlebury 2014, and its ground truth. This needs scikit-image."""
    import skimage.data

    a, b, disparity = skimage.data.stereo_motorcycle()
    truth = np.stack([-disparity, np.zeros_like(disparity)], axis=-1)
    truth[~(np.isfinite(disparity) & (disparity <= np.arange(a.shape[1])))] = np.nan
    return a, b, truth
