"""Separable pooling with any taps: its NumPy definition, and the plans for its kernels."""

from typing import NamedTuple

from pycudaops.core.elements import Array, sum_type
from pycudaops.core.plan import Plan
from pycudaops.layers.base import Operands
from pycudaops.layers.image import ImageLayer, Images
from pycudaops.layers.pooling import fast, general, tiling
from pycudaops.layers.pooling.definition import AxisFilter
from pycudaops.layers.pooling.problem import Problem


class Pooling(NamedTuple):
    down: AxisFilter
    across: AxisFilter

    def forward(self, x: Array) -> Array:
        return self.across.pool(self.down.pool(x.astype(sum_type(x.dtype), copy=False), axis=1), axis=2)

    def backward(self, dy: Array, rows: int, columns: int) -> Array:
        wide = self.across.spread(dy.astype(sum_type(dy.dtype), copy=False), axis=2, pixels=columns)
        return self.down.spread(wide, axis=1, pixels=rows)

    def plan(self, backward: bool, source: Images, result: Images, operands: Operands) -> Plan:
        problem = Problem(self.down, self.across, backward, source, result, operands)
        return fast.plan(problem, tiling.choose(problem)) if fast.supports(problem) else general.plan(problem)


class PoolingLayer(ImageLayer):
    _resampling: Pooling

    def _output_sides(self, name: str, rows: int, columns: int) -> tuple[int, int]:
        down, across = self._resampling
        sides = down.windows(rows), across.windows(columns)
        if sides[0] < 1 or sides[1] < 1:
            window = len(down.taps), len(across.taps)
            padded = rows + down.before + down.after, columns + across.before + across.after
            raise ValueError(f"{self._name}: window is {window}, but must fit in {name}, which is {padded} padded")
        if not (rows and columns) and down.mode != "zeros":
            raise ValueError(f"{self._name}: {name} has sides {rows, columns}, but needs pixels to {down.mode}")
        return sides
