"""Dense optical flow, in both directions and to a fraction of a pixel."""

from pycudaops.flow.estimator import Flow, Motion

__all__ = ["Flow", "Motion"]
