"""Separable pooling with any taps, which `GaussianPool` and `BlurPool` run.

The kernels filter two axes. A signal leaves one of them unfiltered. A volume takes two passes: one over its planes, and
one along its depth, for which each plane counts as a row.
"""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Checker, Op, Planner, accumulator_type, surely
from pycudaops.layers.image import Images, Volumes, infer_gradient, per_side, sides_of, with_sides
from pycudaops.layers.pooling import fast, general, tiling, wide
from pycudaops.layers.pooling.problem import Problem
from pycudaops.layers.pooling.reference import UNFILTERED, AxisFilter

VOLUME_LAYOUTS = {"NCHW": "NCDHW", "NHWC": "NDHWC"}


def check_padding(check: Checker, layout: str, padding: Any) -> tuple[tuple[int, int], ...]:
    """Return `(before, after)` for each side, given those, or one number, or a number for each side."""
    return per_side(check, layout, "padding", padding, partial(check.pair, check=partial(check.integer, least=0)))


class _Pass(NamedTuple):
    """Two filters, which pool the `big` images into the `small` ones."""

    down: AxisFilter
    across: AxisFilter
    big: Images

    @property
    def small(self) -> Images:
        outer, rows, columns, inner = self.big
        return Images(outer, self.down.windows(rows), self.across.windows(columns), inner)

    def pool(self, x: Array) -> Array:
        images = x.reshape(self.big).astype(accumulator_type(x.dtype), copy=False)
        return self.across.pool(self.down.pool(images, axis=1), axis=2)

    def spread(self, dy: Array) -> Array:
        images = dy.reshape(self.small).astype(accumulator_type(dy.dtype), copy=False)
        wide = self.across.spread(images, axis=2, pixels=self.big.columns)
        return self.down.spread(wide, axis=1, pixels=self.big.rows)

    def plan(self, p: Planner, source: Buffer, result: Buffer, *, backward: bool) -> None:
        problem = Problem(
            self.down,
            self.across,
            backward,
            source=self.small if backward else self.big,
            result=self.big if backward else self.small,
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
class _Pooling(Op):
    """What both passes share."""

    filters: tuple[AxisFilter, ...]  # one for each side
    layout: str
    _: KW_ONLY
    takes_volumes: bool = False  # whether an op for images also filters a 5-D array's depth, as it does the rows

    batch_axis = 0

    def fitted_to(self, shape: Shape) -> Self:
        """Return the op whose own layout an array of this shape has."""
        if not self.takes_volumes or len(shape) != 5:
            return self
        filters, layout = (self.filters[0], *self.filters), VOLUME_LAYOUTS[self.layout]
        return replace(self, filters=filters, layout=layout, takes_volumes=False)

    def pooled_shape(self, x: ArraySpec) -> Shape:
        op = self.fitted_to(x.shape)
        axes = list(zip(op.filters, sides := sides_of(x, op.layout), strict=True))
        pooled = [axis.windows(side) for axis, side in axes]
        if any(surely(side < 1) for side in pooled):
            window = tuple(len(axis.taps) for axis in op.filters)
            padded = tuple(side + axis.before + axis.after for axis, side in axes)
            raise ValueError(f"window is {window}, but must fit in {x.name}, which is {padded} padded")
        if any(surely(side == 0) for side in sides) and op.filters[0].mode != "zeros":
            raise ValueError(f"{x.name} has sides {sides}, but needs pixels to {op.filters[0].mode}")
        return with_sides(x.shape, op.layout, *pooled)

    def passes(self, shape: Shape) -> list[_Pass]:
        """Return those that pool an array of `shape`, in order."""
        op = self.fitted_to(shape)
        depth, down, across = (UNFILTERED, UNFILTERED, *op.filters)[-3:]
        passes = [_Pass(down, across, Images.of(shape, op.layout))]
        if depth != UNFILTERED:
            outer, planes, *_ = Volumes.of(shape, op.layout)
            length = passes[0].small.rows * passes[0].small.length
            passes.append(_Pass(depth, UNFILTERED, Images(outer, planes, columns=length, inner=1)))
        return passes


@dataclass(frozen=True)
class Spread(_Pooling):
    input_shape: Shape

    def infer(self, dy: ArraySpec) -> ArraySpec:
        return infer_gradient(dy, self.input_shape, result_shape=self.pooled_shape)

    def reference(self, dy: Array) -> Array:
        first, *later = self.passes(self.input_shape)
        for each in later:
            dy = each.spread(dy).astype(dy.dtype)
        return first.spread(dy).reshape(self.input_shape)

    def plan(self, p: Planner, dy: Buffer, dx: Buffer) -> None:
        first, *later = self.passes(dx.shape)
        for each in later:
            between = p.scratch(each.big, dy.dtype)
            p.call(Spread((each.down, each.across), "NHWC", each.big), dy.view(each.small), between)
            dy = between
        first.plan(p, dy, dx, backward=True)


@dataclass(frozen=True)
class Pool(_Pooling):
    gradient = Spread
    linear = True
    adapts_layout = True

    def infer(self, x: ArraySpec) -> ArraySpec:
        x.require_float()
        return ArraySpec(self.pooled_shape(x), x.dtype)

    def reference(self, x: Array) -> Array:
        shape, (*earlier, last) = self.pooled_shape(ArraySpec(x.shape, x.dtype)), self.passes(x.shape)
        for each in earlier:
            x = each.pool(x).astype(x.dtype)
        return last.pool(x).reshape(shape)

    def plan(self, p: Planner, x: Buffer, y: Buffer) -> None:
        *earlier, last = self.passes(x.shape)
        for each in earlier:
            between = p.scratch(each.small, x.dtype)
            p.call(Pool((each.down, each.across), "NHWC"), x.view(each.big), between)
            x = between
        last.plan(p, x, y, backward=False)
