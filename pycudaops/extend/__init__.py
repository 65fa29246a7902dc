"""What a layer is written with, ours and yours. docs/new-operator.md is the guide."""

from pycudaops.core.arguments import Checker
from pycudaops.core.elements import accumulator_type
from pycudaops.core.geometry import ceil_div, needs_wide_index, round_up, vector_width
from pycudaops.core.magic import divisor
from pycudaops.core.plan import Buffer
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.declarations import BadCall, Benchmark, Case, Declaration, random_array
from pycudaops.extend.layer import Layer
from pycudaops.extend.op import Op
from pycudaops.extend.planner import Planner
from pycudaops.extend.stopwatch import Stopwatch

__all__ = [
    "ArraySpec",
    "BadCall",
    "Benchmark",
    "Buffer",
    "Case",
    "Checker",
    "Declaration",
    "Layer",
    "Op",
    "Planner",
    "Stopwatch",
    "accumulator_type",
    "ceil_div",
    "divisor",
    "needs_wide_index",
    "random_array",
    "round_up",
    "vector_width",
]
