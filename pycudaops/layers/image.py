"""What the layers of images share. For those that resample, the three layouts all reduce to one shape."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Op

ROW_AXIS = {"NCHW": 2, "NHWC": 1, "CHWN": 1}
"""For each layout, the axis of the rows. The columns follow it."""


class Images(NamedTuple):
    """The shape that all layouts have, once the axes on each side of the image are merged."""

    outer: int
    rows: int
    columns: int
    inner: int

    @classmethod
    def of(cls, shape: Shape, layout: str) -> "Images":
        axis = ROW_AXIS[layout]
        return cls(prod(shape[:axis]), shape[axis], shape[axis + 1], prod(shape[axis + 2 :]))

    @property
    def length(self) -> int:
        """The elements in one row."""
        return self.columns * self.inner

    @property
    def size(self) -> int:
        return prod(self)


@dataclass(frozen=True)
class ImageOp(Op):
    """An op whose arrays are all "NCHW", or all "NHWC"."""

    layout: str

    batch_axis = 0

    @property
    def is_planar(self) -> bool:
        return self.layout == "NCHW"

    def require_images(self, images: ArraySpec) -> None:
        images.require_float()
        images.require_axes(*self.layout)

    def sizes(self, images: ArraySpec | Array) -> tuple[int, ...]:
        """Return N, C, H and W."""
        return tuple(images.shape[self.layout.index(axis)] for axis in "NCHW")

    def with_channels(self, shape: Shape, channels: int) -> Shape:
        return tuple(channels if axis == "C" else size for axis, size in zip(self.layout, shape, strict=True))

    def to_nhwc(self, images: Array, dtype: DTypeLike) -> Array:
        return np.asarray(np.moveaxis(images, self.layout.index("C"), -1), dtype, order="C")

    def from_nhwc(self, images: Array) -> Array:
        return np.moveaxis(images, -1, self.layout.index("C"))


def sides_of(images: ArraySpec, layout: str) -> Shape:
    """Return the rows and columns, or raise an error if the array is not 4-D."""
    images.require_axes(*layout)
    return images.shape[ROW_AXIS[layout] :][:2]


def with_sides(shape: Shape, layout: str, rows: int, columns: int) -> Shape:
    axis = ROW_AXIS[layout]
    return *shape[:axis], rows, columns, *shape[axis + 2 :]


def infer_copies(x: ArraySpec, result_shape: Callable[[ArraySpec], Shape]) -> ArraySpec:
    """The result of a forward pass that only copies pixels, and so takes integers and booleans too."""
    if x.dtype.kind not in "biu":
        x.require_float()
    return ArraySpec(result_shape(x), x.dtype)


def infer_gradient(dy: ArraySpec, input_shape: Shape, result_shape: Callable[[ArraySpec], Shape]) -> ArraySpec:
    """The result of a backward pass. `dy` must have the shape that the forward pass gives for `input_shape`."""
    dy.require_float()
    dx = ArraySpec(input_shape, dy.dtype, "input_shape")
    dy.require_shape(result_shape(dx), origin=dx)
    return dx
