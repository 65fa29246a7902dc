"""The layers as `torch.nn.Module`s, functions that stand in for PyTorch's, and `convert` for a whole model."""

import pycudaops
from pycudaops.core.extras import needs_extra

with needs_extra("torch", __name__):
    from pycudaops.interop.torch.blur_pool import BlurPool as BlurPool
    from pycudaops.interop.torch.blurring import gaussian_blur
    from pycudaops.interop.torch.conversion import convert
    from pycudaops.interop.torch.correlating import CorrBlock as CorrBlock
    from pycudaops.interop.torch.correlating import Correlation as Correlation
    from pycudaops.interop.torch.correlating import SpatialCorrelationSampler as SpatialCorrelationSampler
    from pycudaops.interop.torch.correlating import spatial_correlation_sample
    from pycudaops.interop.torch.interpolation import interpolate
    from pycudaops.interop.torch.modules import built_in as _built_in
    from pycudaops.interop.torch.modules import module_for
    from pycudaops.interop.torch.sorting import argsort, sort, topk
    from pycudaops.interop.torch.splatting import Splat as Splat
    from pycudaops.interop.torch.splatting import softsplat

Aggregate = _built_in(pycudaops.Aggregate)
Argsort = _built_in(pycudaops.Argsort)
ChannelMaxPool = _built_in(pycudaops.ChannelMaxPool)
CorrelationLookup = _built_in(pycudaops.CorrelationLookup)
GaussianPool = _built_in(pycudaops.GaussianPool)
NearestUpsample = _built_in(pycudaops.NearestUpsample)
RadialMask = _built_in(pycudaops.RadialMask)
Resize = _built_in(pycudaops.Resize)
Warp = _built_in(pycudaops.Warp)

__all__ = ["argsort", "convert", "gaussian_blur", "interpolate", "module_for", "softsplat", "sort"]
__all__ += ["spatial_correlation_sample", "topk"]
__all__ += sorted(name for name, value in dict(globals()).items() if isinstance(value, type))
