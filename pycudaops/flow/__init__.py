"""Dense optical flow, in both directions and to a fraction of a pixel."""

from pycudaops.files.flow_formats import read_flow, write_flow
from pycudaops.flow.colour import colour_flow
from pycudaops.flow.estimator import Flow, Motion

__all__ = ["Flow", "Motion", "colour_flow", "read_flow", "write_flow"]
