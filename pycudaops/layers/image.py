"""What the layers of images share. Those that resample also take signals and volumes, and all reduce to one shape."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Checker, Op

_T = TypeVar("_T")

SIDE_AXES = {
    "NCHW": slice(2, 4),
    "NHWC": slice(1, 3),
    "CHWN": slice(1, 3),
    "NCW": slice(2, 3),
    "NWC": slice(1, 2),
    "NCDHW": slice(2, 5),
    "NDHWC": slice(1, 4),
}
"""For each layout, the axes that are resampled."""


class Volumes(NamedTuple):
    """The shape that all layouts have, once the axes before and after the sides are merged. A missing side is 1."""

    outer: int
    planes: int
    rows: int
    columns: int
    inner: int

    @classmethod
    def of(cls, shape: Shape, layout: str) -> "Volumes":
        axes = SIDE_AXES[layout]
        planes, rows, columns = (1, 1, *shape[axes])[-3:]
        return cls(prod(shape[: axes.start]), planes, rows, columns, prod(shape[axes.stop :]))

    @property
    def length(self) -> int:
        """The elements in one row."""
        return self.columns * self.inner


class Images(NamedTuple):
    """The same for kernels that know no depth: a volume's planes are images, and signals are the rows of one image."""

    outer: int
    rows: int
    columns: int
    inner: int

    @classmethod
    def of(cls, shape: Shape, layout: str) -> "Images":
        outer, planes, rows, columns, inner = Volumes.of(shape, layout)
        return cls(outer * planes, rows, columns, inner) if "H" in layout else cls(1, outer, columns, inner)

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
        return tuple(images.shape[axis] for axis in axes_from(self.layout))

    def with_channels(self, shape: Shape, channels: int) -> Shape:
        return tuple(channels if axis == "C" else size for axis, size in zip(self.layout, shape, strict=True))

    def to_nhwc(self, images: Array, dtype: DTypeLike) -> Array:
        return np.asarray(np.moveaxis(images, self.layout.index("C"), -1), dtype, order="C")

    def from_nhwc(self, images: Array) -> Array:
        return np.moveaxis(images, -1, self.layout.index("C"))


def axes_from(layout: str) -> list[int]:
    """Return the permutation that takes an array in `layout` to PyTorch's order: N, C and then the sides."""
    return [layout.index(axis) for axis in "NCDHW" if axis in layout]


def axes_to(layout: str) -> list[int]:
    """Return the permutation that takes an array in PyTorch's order to `layout`."""
    return [axes_from(layout).index(axis) for axis in range(len(layout))]


def per_side(check: Checker, layout: str, name: str, value: Any, each: Callable[[str, Any], _T]) -> tuple[_T, ...]:
    """Return an argument that is one value, or one for each side, as a tuple of those."""
    count = len(layout[SIDE_AXES[layout]])
    rule = ("one value", "one value or a pair", "one value or three")[count - 1]
    return check.several(name, value, each, count=count, rule=f"{rule}, as the layout is {layout}")


def sides_of(images: ArraySpec, layout: str) -> Shape:
    """Return the sides, or raise an error if the array does not have the layout's axes."""
    images.require_axes(*layout)
    return images.shape[SIDE_AXES[layout]]


def with_sides(shape: Shape, layout: str, *sides: int) -> Shape:
    axes = SIDE_AXES[layout]
    return *shape[: axes.start], *sides, *shape[axes.stop :]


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
