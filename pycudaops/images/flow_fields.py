"""Flow on the host, as its files and its pictures take it."""

import numpy as np
from numpy.typing import ArrayLike

from pycudaops.core.elements import Array

UNKNOWN_ABOVE = 1e9  # pixels, as in Middlebury's files


def checked_flow(flow: ArrayLike) -> Array:
    """Return a caller's flow as float32 (H, W, 2)."""
    array = np.asarray(flow)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"flow has type {array.dtype}, but must be an array of real numbers on the host")
    if array.ndim != 3 or array.shape[2] != 2 or not array.size:
        remedy = ". Move u and v last, with np.moveaxis(flow, 0, -1)" if array.ndim == 3 and len(array) == 2 else ""
        raise ValueError(f"flow has shape {array.shape}, but must be (H, W, 2){remedy}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)
