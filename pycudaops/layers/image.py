"""What the layers that resample images share: three layouts, which all reduce to one shape."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from pycudaops.core.elements import Shape
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.layer import Layer, OpType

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


class ImageLayer(Layer[OpType]):
    layout: str

    def fprop(self, x: Any, *, out: Any = None, alpha: float = 1.0, beta: float = 0.0, inference: bool = False) -> Any:
        """Return `out = alpha * layer(x) + beta * out`. With `inference`, nothing is kept for `bprop`."""
        return self._fprop((x,), out, alpha, beta, inference)

    def bprop(
        self, dy: Any, *, out: Any = None, alpha: float = 1.0, beta: float = 0.0, input_shape: Shape | None = None
    ) -> Any:
        """Return `out = alpha * dx + beta * out`, where `dx` is the gradient with respect to the input.

        The input's shape comes from `input_shape`, else `out`, else the last `fprop`.
        """
        return self._backward_for(self._find_input_shape(input_shape, out, dy)).call((dy,), out, alpha, beta)[0]
