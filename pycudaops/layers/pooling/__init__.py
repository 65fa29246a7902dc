"""Separable pooling with any taps, which `GaussianPool` and `BlurPool` run."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Checker, Op, Planner, accumulator_type, surely
from pycudaops.layers.image import Images, infer_gradient, sides_of, with_sides
from pycudaops.layers.pooling import fast, general, tiling, wide
from pycudaops.layers.pooling.problem import Problem
from pycudaops.layers.pooling.reference import AxisFilter


def check_padding(check: Checker, padding: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return `((top, bottom), (left, right))`, given that, or one number, or a `(y, x)` pair."""
    return check.pair("padding", padding, partial(check.pair, check=partial(check.integer, least=0)))


@dataclass(frozen=True)
class _Pooling(Op):
    """What both passes share."""

    down: AxisFilter
    across: AxisFilter
    layout: str

    batch_axis = 0

    def pooled_shape(self, x: ArraySpec) -> Shape:
        down, across, (rows, columns) = self.down, self.across, sides_of(x, self.layout)
        if surely(down.windows(rows) < 1) or surely(across.windows(columns) < 1):
            window = len(down.taps), len(across.taps)
            padded = rows + down.before + down.after, columns + across.before + across.after
            raise ValueError(f"window is {window}, but must fit in {x.name}, which is {padded} padded")
        if surely(rows * columns == 0) and down.mode != "zeros":
            raise ValueError(f"{x.name} has sides {rows, columns}, but needs pixels to {down.mode}")
        return with_sides(x.shape, self.layout, down.windows(rows), across.windows(columns))

    def launch(self, p: Planner, source: Buffer, result: Buffer, *, backward: bool) -> None:
        problem = Problem(
            self.down,
            self.across,
            backward,
            source=Images.of(source.shape, self.layout),
            result=Images.of(result.shape, self.layout),
            dtype=source.dtype,
            alignments=(source.alignment, result.alignment),
            blends=p.blends,
            shared_bytes=p.limits.shared_bytes,
        )
        if any(max(axis.before, axis.after) >= len(axis.taps) for axis in (self.down, self.across)):
            general.plan(p, problem, source, result)  # The others count on every window to touch the image.
        elif fast.supports(problem):
            problem = tiling.with_few_alignments(problem)
            fast.plan(p, problem, tiling.choose(problem.for_tuning()), source, result)
        elif wide.supports(problem):
            wide.plan(p, problem, source, result)
        else:
            general.plan(p, problem, source, result)


@dataclass(frozen=True)
class Spread(_Pooling):
    input_shape: Shape

    def infer(self, dy: ArraySpec) -> ArraySpec:
        return infer_gradient(dy, self.input_shape, result_shape=self.pooled_shape)

    def reference(self, dy: Array) -> Array:
        images = dy.reshape(Images.of(dy.shape, self.layout)).astype(accumulator_type(dy.dtype), copy=False)
        _, rows, columns, _ = Images.of(self.input_shape, self.layout)
        wide = self.across.spread(images, axis=2, pixels=columns)
        return self.down.spread(wide, axis=1, pixels=rows).reshape(self.input_shape)

    def plan(self, p: Planner, dy: Buffer, dx: Buffer) -> None:
        self.launch(p, dy, dx, backward=True)


@dataclass(frozen=True)
class Pool(_Pooling):
    gradient = Spread
    linear = True
    adapts_layout = True

    def infer(self, x: ArraySpec) -> ArraySpec:
        x.require_float()
        return ArraySpec(self.pooled_shape(x), x.dtype)

    def reference(self, x: Array) -> Array:
        images = x.reshape(Images.of(x.shape, self.layout)).astype(accumulator_type(x.dtype), copy=False)
        pooled = self.across.pool(self.down.pool(images, axis=1), axis=2)
        return pooled.reshape(with_sides(x.shape, self.layout, *pooled.shape[1:3]))

    def plan(self, p: Planner, x: Buffer, y: Buffer) -> None:
        self.launch(p, x, y, backward=False)
