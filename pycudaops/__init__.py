"""GPU layers on PyCUDA that run at the speed of the card's memory."""

from pycudaops.core.errors import Error
from pycudaops.core.magic import magic32
from pycudaops.layers.aggregate import Aggregate
from pycudaops.layers.argsort import Argsort
from pycudaops.layers.backtrack import Backtrack
from pycudaops.layers.channel_max_pool import ChannelMaxPool
from pycudaops.layers.gaussian_pool import GaussianPool
from pycudaops.layers.merge_matches import MergeMatches
from pycudaops.layers.nearest_upsample import NearestUpsample
from pycudaops.layers.radial_mask import RadialMask
from pycudaops.runtime.registry import KernelRegistry

__version__ = "0.1.0"

__all__ = [
    "Aggregate",
    "Argsort",
    "Backtrack",
    "ChannelMaxPool",
    "Error",
    "GaussianPool",
    "KernelRegistry",
    "MergeMatches",
    "NearestUpsample",
    "RadialMask",
    "magic32",
]
