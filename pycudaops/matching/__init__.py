"""Dense image matching on the correlation pyramid."""

from pycudaops.matching.flow import densify
from pycudaops.matching.matcher import Matcher

__all__ = ["Matcher", "densify"]
