"""The maximum over all channels and a window, and its gradient, in NumPy."""

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import accumulator_type
from pycudaops.layers.index_check import Windows
from pycudaops.layers.pyramid.reference import slabs


def pool(windows: Windows, x: Array) -> tuple[Array, Array]:
    # Only the positions that hold their window's maximum are searched for its channel.
    size, stride, columns = windows.size, windows.stride, x.shape[3]
    wide = accumulator_type(x.dtype)
    best = np.lib.stride_tricks.sliding_window_view(x.max(axis=1).astype(wide), (size, size), (1, 2))[
        :, ::stride, ::stride
    ]
    b, row, column, r, s = np.nonzero((best == best.max(axis=(3, 4), keepdims=True)) | np.isnan(best))
    y, left = row * stride + r, column * stride + s
    indices = np.full(best.shape[:3], np.iinfo(np.int64).max)
    for some in slabs((len(b), windows.channels)):
        channel = x[b[some], :, y[some], left[some]].astype(wide, copy=False).argmax(axis=1)  # the first NaN or maximum
        np.minimum.at(
            indices, (b[some], row[some], column[some]), (channel * x.shape[2] + y[some]) * columns + left[some]
        )
    channel, position = np.divmod(indices, x[0, 0].size)
    return x[np.arange(len(x))[:, None, None], channel, position // columns, position % columns], indices


def unpool(windows: Windows, dy: Array, indices: Array) -> Array:
    dx = np.zeros((len(dy), *windows[:3]), accumulator_type(dy.dtype))
    held = windows.hold(indices)
    np.add.at(dx.reshape(len(dy), -1), (held.nonzero()[0], indices[held]), dy[held].astype(dx.dtype))
    return dx
