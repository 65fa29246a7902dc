"""The layers as `torch.nn.Module`s, on CUDA and CPU tensors of any strides. They keep no state."""

import pycudaops
from pycudaops.core.extras import needs_extra

with needs_extra("torch", __name__):
    from pycudaops.interop.torch.blur_pool import BlurPool as BlurPool
    from pycudaops.interop.torch.modules import built_in as _built_in
    from pycudaops.interop.torch.modules import module_for

Aggregate = _built_in(pycudaops.Aggregate)
Argsort = _built_in(pycudaops.Argsort)
ChannelMaxPool = _built_in(pycudaops.ChannelMaxPool)
GaussianPool = _built_in(pycudaops.GaussianPool)
NearestUpsample = _built_in(pycudaops.NearestUpsample)
RadialMask = _built_in(pycudaops.RadialMask)
Warp = _built_in(pycudaops.Warp)

__all__ = ["module_for", *sorted(name for name, value in dict(globals()).items() if isinstance(value, type))]
