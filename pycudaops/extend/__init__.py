"""What a layer is written with, ours and yours. docs/new-operator.md is the guide."""

from pycudaops.core.arguments import Checker
from pycudaops.core.elements import accumulator_type, bits_type, is_float
from pycudaops.core.geometry import SharedLayout, ceil_div, needs_wide_index, round_up, vector_width
from pycudaops.core.magic import divisor
from pycudaops.core.plan import Buffer
from pycudaops.core.spec import ArraySpec, surely
from pycudaops.extend.declarations import BadCall, Benchmark, Case, Declaration, random_array
from pycudaops.extend.layer import Layer
from pycudaops.extend.op import Op
from pycudaops.extend.pipeline import Pipeline
from pycudaops.extend.planner import Planner
from pycudaops.extend.stages import Stages
from pycudaops.extend.stopwatch import Stopwatch
from pycudaops.runtime.arrays import on_device, to_host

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
    "Pipeline",
    "Planner",
    "SharedLayout",
    "Stages",
    "Stopwatch",
    "accumulator_type",
    "bits_type",
    "ceil_div",
    "divisor",
    "is_float",
    "needs_wide_index",
    "on_device",
    "random_array",
    "round_up",
    "surely",
    "to_host",
    "vector_width",
]
