"""neon's tensors, which wrap NumPy's memory or PyCUDA's. Only the adapters for neon take them."""

from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.core.errors import arguments_of
from pycudaops.runtime.arrays import view
from pycudaops.runtime.arrays.base import View, traits_of
from pycudaops.runtime.arrays.gpuarray import GPUARRAYS


def _view_tensor(buffer: Any, name: str) -> View:
    if isinstance(data := getattr(buffer, "_tensor", None), np.ndarray):
        return view(data, name)
    if hasattr(buffer, "gpudata") and hasattr(buffer, "backend"):
        shape, stream = tuple(map(int, buffer.shape)), getattr(buffer.backend.stream, "handle", 0)
        return GPUARRAYS.inspect(buffer, name, shape, np.dtype(buffer.dtype), buffer.is_contiguous, stream)
    return view(buffer, name)


def view_buffer(buffer: Any, shape: Shape, owner: str, name: str) -> View:
    """Describe as `shape`, which is CHWN, a tensor of either of neon's backends or any other array.

    The buffer itself may be (C*H*W, N).
    """
    with arguments_of(owner):
        found = _view_tensor(buffer, name)
        old = found.traits
        if old.shape not in (shape, flat := (prod(shape[:3]), shape[3])):
            raise ValueError(f"{name} has shape {old.shape}, but must be {shape} or {flat}")
    data = found.data.reshape(shape) if old.library.on_host else found.data  # Splitting an axis never copies.
    traits = traits_of(shape, old.dtype, old.library, old.device, old.alignment, old.writable)
    return found._replace(traits=traits, data=data)
