"""One pass of pooling over arrays of known shape, as the planners see it."""

from typing import NamedTuple

from pycudaops.layers.base import Operands
from pycudaops.layers.image import Images
from pycudaops.layers.pooling.definition import AxisFilter


class Problem(NamedTuple):
    down: AxisFilter
    across: AxisFilter
    backward: bool
    source: Images
    result: Images
    operands: Operands

    @property
    def big(self) -> Images:
        """The layer's input, or its gradient."""
        return self.result if self.backward else self.source

    @property
    def small(self) -> Images:
        """The layer's output, or its gradient."""
        return self.source if self.backward else self.result
