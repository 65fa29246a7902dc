"""GPU layers on PyCUDA that run at the speed of the card's memory."""

from pycudaops.core.errors import Error
from pycudaops.core.magic import magic32
from pycudaops.layers.argsort import Argsort
from pycudaops.layers.gaussian_pool import GaussianPool
from pycudaops.layers.nearest_upsample import NearestUpsample
from pycudaops.runtime.registry import KernelRegistry

__version__ = "0.1.0"

__all__ = ["Argsort", "Error", "GaussianPool", "KernelRegistry", "NearestUpsample", "magic32"]
