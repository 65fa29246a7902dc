"""One level of the lookup and its gradients, in NumPy. All arrays are NHWC."""

import numpy as np

from pycudaops.core.elements import Array

LARGEST_COORDINATE = 2.0**29
"""From here on, a position counts as outside at every level."""


class LevelWindows:
    """Each pixel's window of whole pixels in one level of b. Its axes are x and then y, as those of the results are."""

    def __init__(self, level: Array, coords: Array, number: int, radius: int) -> None:
        count, rows, columns, channels = self._shape = level.shape
        self._is_near = (np.abs(coords) < LARGEST_COORDINATE).all(axis=-1, keepdims=True)
        scaled = np.where(self._is_near, coords / 2**number, -2 * LARGEST_COORDINATE)
        self._across, self._down = np.moveaxis((scaled - np.floor(scaled)).astype(level.dtype), -1, 0)[..., None, None]
        left, top = np.moveaxis(np.floor(scaled).astype(np.int64) - radius, -1, 0)[..., None, None]
        x, y = left + np.arange(2 * radius + 2)[:, None], top + np.arange(2 * radius + 2)
        self._inside = (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
        self._pixels = ((np.arange(count).reshape(-1, 1, 1, 1, 1) * rows + y) * columns + x) * self._inside
        self._flat = level.reshape(count * rows * columns, channels)

    def products(self, a: Array) -> Array:
        products = np.zeros(self._pixels.shape, a.dtype)
        for at in np.ndindex(products.shape[3:] if self._flat.size else (0,)):
            products[..., *at] = np.einsum("nyxc,nyxc->nyx", a, self._flat[self._pixels[..., *at]])
        return np.where(self._inside, products, 0)

    def _along_x(self, windows: Array) -> Array:
        return np.asarray((1 - self._across) * windows[..., :-1, :] + self._across * windows[..., 1:, :])

    def _along_y(self, windows: Array) -> Array:
        return np.asarray((1 - self._down) * windows[..., :-1] + self._down * windows[..., 1:])

    def blend(self, products: Array) -> Array:
        return self._along_y(self._along_x(products))

    def position_gradient(self, dy: Array, products: Array) -> Array:
        slopes = self._along_y(np.diff(products, axis=-2)), self._along_x(np.diff(products, axis=-1))
        return np.where(self._is_near, np.stack([(dy * slope).sum(axis=(-2, -1)) for slope in slopes], axis=-1), 0)

    def feature_gradients(self, dy: Array, a: Array) -> tuple[Array, Array]:
        """Return those of `a` and of the level, as products with the sparse gradient of the volume."""
        from scipy import sparse  # It takes longer to import than this whole package.

        # Blending the padded gradient from the other end is the blending's transpose.
        dwindows = self.blend(np.pad(dy, [(0, 0)] * 3 + [(1, 1)] * 2)[..., ::-1, ::-1])[..., ::-1, ::-1]
        counts = self._inside.sum(axis=(-2, -1)).ravel()
        entries = dwindows[self._inside], self._pixels[self._inside], np.concatenate([[0], counts.cumsum()])
        dvolume = sparse.csr_array(entries, shape=(len(counts), len(self._flat)))
        dlevel = dvolume.T @ a.reshape(len(counts), a.shape[3])
        return (dvolume @ self._flat).reshape(a.shape), dlevel.reshape(self._shape)
