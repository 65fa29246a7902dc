"""Dense image matching on the correlation pyramid."""

from pycudaops.matching.interpolation import densify
from pycudaops.matching.matcher import Matcher

__all__ = ["Matcher", "densify"]
