"""The base of layers that resample images linearly, in any of the three layouts."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple, Protocol

from pycudaops.core.elements import Array, Shape
from pycudaops.core.plan import PLAN_CACHE_SIZE, Plan, Slot
from pycudaops.layers.base import Layer, Operands, Result, Task
from pycudaops.runtime.arrays import Form, view

ROW_AXIS = {"NCHW": 2, "NHWC": 1, "CHWN": 1}
"""For each layout, the axis of the rows. The columns follow it."""

IN, OUT, ALPHA, BETA = map(Slot, range(4))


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


class Resampling(Hashable, Protocol):
    """The mathematics of an image layer: hashable, stateless, and in terms of `Images`."""

    def forward(self, x: Array) -> Array: ...

    def backward(self, dy: Array, rows: int, columns: int) -> Array: ...

    def plan(self, backward: bool, source: Images, result: Images, operands: Operands) -> Plan: ...


@lru_cache(maxsize=PLAN_CACHE_SIZE)
def _plan(resampling: Resampling, layout: str, backward: bool, operands: Operands) -> Plan:
    source, result = (Images.of(shape, layout) for shape in operands.shapes)
    return resampling.plan(backward, source, result, operands)


class ImageLayer(Layer, ABC):
    _resampling: Resampling

    def __init__(self, layout: str) -> None:
        super().__init__()
        self.layout = self._check.choice("layout", layout, ROW_AXIS)

    @abstractmethod
    def _output_sides(self, name: str, rows: int, columns: int) -> tuple[int, int]:
        """Return the sides of the result, or raise an error about argument `name`."""

    def _check_input_type(self, x: Form, blend: bool) -> None:
        self._require_float("x", x)

    def _sides(self, name: str, shape: Shape) -> Shape:
        if len(shape) != 4:
            raise ValueError(f"{self._name}: {name} has shape {shape}, but must be 4-D ({self.layout})")
        axis = ROW_AXIS[self.layout]
        return shape[axis : axis + 2]

    def _with_sides(self, shape: Shape, sides: Shape) -> Shape:
        axis = ROW_AXIS[self.layout]
        return shape[:axis] + sides + shape[axis + 2 :]

    def _output_shape(self, name: str, shape: Shape) -> Shape:
        return self._with_sides(shape, self._output_sides(name, *self._sides(name, shape)))

    def fprop(self, x: Any, *, out: Any = None, alpha: float = 1.0, beta: float = 0.0, inference: bool = False) -> Any:
        """Return `out = alpha * layer(x) + beta * out`. With `inference`, nothing is kept for `bprop`."""
        source = view(x, self._name, "x")
        (result,) = self._call(ImageLayer._forward, None, (source,), (out,), alpha, beta)
        if not inference and self._input_shape is not source.form.shape:
            self._input_shape = source.form.shape
        return result

    def bprop(
        self, dy: Any, *, out: Any = None, alpha: float = 1.0, beta: float = 0.0, input_shape: Shape | None = None
    ) -> Any:
        """Return `out = alpha * dx + beta * out`, where `dx` is the gradient with respect to the input.

        The input's shape comes from `input_shape`, else `out`, else the last `fprop`.
        """
        source = view(dy, self._name, "dy")
        origin = self._find_input_shape(input_shape, out, source.form.shape)
        return self._call(ImageLayer._backward, origin, (source,), (out,), alpha, beta)[0]

    def _forward(self, _: None, blend: bool, x: Form) -> Task:
        self._check_input_type(x, blend)
        shape, resampling, images = (
            self._output_shape("x", x.shape),
            self._resampling,
            Images.of(x.shape, self.layout),
        )
        planner = partial(_plan, resampling, self.layout, False)
        return Task(
            {"x": x}, (Result(shape, x.dtype),), lambda x: resampling.forward(x.reshape(images)).reshape(shape), planner
        )

    def _backward(self, origin: tuple[str, Shape], blend: bool, dy: Form) -> Task:
        self._require_float("dy", dy)
        name, shape = origin
        self._require_shape("dy", dy, self._output_shape(name, shape), origin)
        resampling, images, sides = (self._resampling, Images.of(dy.shape, self.layout), self._sides(name, shape))
        planner = partial(_plan, resampling, self.layout, True)
        return Task(
            {"dy": dy},
            (Result(shape, dy.dtype),),
            lambda dy: resampling.backward(dy.reshape(images), *sides).reshape(shape),
            planner,
        )
