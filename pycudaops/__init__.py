"""GPU layers on PyCUDA that run at the speed of the card's memory."""

from pycudaops.core.errors import Error as Error
from pycudaops.core.magic import magic32 as magic32
from pycudaops.layers.aggregate import Aggregate as Aggregate
from pycudaops.layers.argsort import Argsort as Argsort
from pycudaops.layers.backtrack import Backtrack as Backtrack
from pycudaops.layers.channel_max_pool import ChannelMaxPool as ChannelMaxPool
from pycudaops.layers.correlation.lookup import CorrelationLookup as CorrelationLookup
from pycudaops.layers.correlation.shifts import Correlation as Correlation
from pycudaops.layers.gaussian_pool import GaussianPool as GaussianPool
from pycudaops.layers.merge_matches import MergeMatches as MergeMatches
from pycudaops.layers.nearest_upsample import NearestUpsample as NearestUpsample
from pycudaops.layers.radial_mask import RadialMask as RadialMask
from pycudaops.layers.resize import Resize as Resize
from pycudaops.layers.splat import Splat as Splat
from pycudaops.layers.warp import Warp as Warp
from pycudaops.runtime.registry import KernelRegistry as KernelRegistry

__version__ = "0.3.0"

__all__ = sorted(name for name, value in dict(globals()).items() if callable(value))
