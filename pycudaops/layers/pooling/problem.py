"""One pass of pooling over arrays of known shape, as the planners see it."""

from typing import NamedTuple

from pycudaops.core.elements import DType
from pycudaops.extend import Buffer, Planner, accumulator_type, vector_width
from pycudaops.layers.image import Images
from pycudaops.layers.pooling.reference import AxisFilter


class AxisStep(NamedTuple):
    """A filter along the middle axis of (outer, `pixels` or its windows, `inner`)."""

    axis: AxisFilter
    pixels: int
    inner: int
    source: Buffer
    result: Buffer


class Problem(NamedTuple):
    down: AxisFilter
    across: AxisFilter
    backward: bool
    source: Images
    result: Images
    dtype: DType
    alignments: tuple[int, int]  # of the source and the result
    blends: bool
    shared_bytes: int  # the most that a block can have

    @property
    def big(self) -> Images:
        """The layer's input, or its gradient."""
        return self.result if self.backward else self.source

    @property
    def small(self) -> Images:
        """The layer's output, or its gradient."""
        return self.source if self.backward else self.result

    def for_tuning(self) -> "Problem":
        """Leave out the taps' values and the number of images, so that one choice of tiles serves all of those."""
        source, result = Images(1, *self.source[1:]), Images(1, *self.result[1:])
        return Problem(self.down.unweighted(), self.across.unweighted(), self.backward, source, result, *self[5:])

    def access_widths(self, in_step: int, out_step: int) -> tuple[int, int]:
        """Return the most elements in one access to rows of the input, and of the output, that divide each step."""
        itemsize, (in_alignment, out_alignment) = self.dtype.itemsize, self.alignments
        in_width = vector_width(itemsize, in_alignment, self.source.length, in_step)
        return in_width, vector_width(itemsize, out_alignment, self.result.length, out_step)

    def one_axis_at_a_time(self, p: Planner, source: Buffer, result: Buffer) -> tuple[AxisStep, AxisStep]:
        """Filter down and then across, or the reverse backward, through the small side's rows at full width."""
        big = self.big
        middle = p.scratch(big._replace(rows=self.small.rows), accumulator_type(self.dtype))
        down, across = (self.down, big.rows, big.length), (self.across, big.columns, big.inner)
        first, second = (across, down) if self.backward else (down, across)
        return AxisStep(*first, source, middle), AxisStep(*second, middle, result)
