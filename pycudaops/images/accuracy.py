"""Scores matches and flow against a ground truth: (H, W, 2) flow on the first image's grid, NaN where unknown."""

import numpy as np

from pycudaops.core.elements import Array


def endpoint_errors(motion: Array, truth: Array) -> Array:
    """Return the distance from each vector of `truth` that is known."""
    errors: Array = np.linalg.norm((motion - truth)[np.isfinite(truth).all(axis=-1)], axis=-1)
    return errors


def _share_within(errors: Array, pixels: float) -> float:
    return float(np.count_nonzero(errors <= pixels) / max(errors.size, 1))


def flow_scores(flow: Array, truth: Array) -> tuple[float, float, float]:
    """Return the mean error, and the shares of the pixels with ground truth that are within 1 and 3 pixels of it."""
    errors = endpoint_errors(flow, truth)
    return float(errors.mean(dtype=np.float64)), _share_within(errors, 1), _share_within(errors, 3)


def precision(matches: Array, truth: Array) -> float:
    """Return the share of matches within 10 pixels, among those with ground truth at their `.txt` coordinates."""
    x, y = np.rint(matches[:, :2] + 0.5).astype(int).clip(0, np.subtract(truth.shape[1::-1], 1)).T
    return _share_within(endpoint_errors(matches[:, 2:4] - matches[:, :2], truth[y, x]), 10)


def flow_accuracy(flow: Array, truth: Array) -> tuple[float, float]:
    """Return the shares of the pixels with ground truth that are within 3 pixels of it, and within 10."""
    errors = endpoint_errors(flow, truth)
    return _share_within(errors, 3), _share_within(errors, 10)
