"""Any other array that has `__cuda_array_interface__`. Its library is unknown, so results are `GPUArray`s."""

from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.runtime import streams
from pycudaops.runtime.arrays import DeviceLibrary, View, is_contiguous, strided_error
from pycudaops.runtime.context import Context
from pycudaops.runtime.gpuarrays import GPUArrays, fetch
from pycudaops.runtime.launcher import Launcher


class ExportedArrays(GPUArrays):
    def accepts(self, kind: type) -> bool:
        return False  # The interface can belong to an instance, so this is asked about each array that others refuse.

    def view(self, array: Any, owner: str, name: str) -> View:
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        (address, read_only), strides = interface["data"], interface.get("strides")
        if interface.get("mask") is not None:
            raise ValueError(f"{owner}: {name} has a mask, but must have none. Fill in its masked elements first")
        if strides is not None and not is_contiguous(shape, strides, dtype.itemsize):
            raise strided_error(owner, name, shape, strides, "its library's ascontiguousarray")
        runner = Launcher.of(Context.owning(address)) if prod(shape) else None
        found = self.describe(shape, dtype, runner, address or 0, owner, name)
        return found._replace(
            form=found.form._replace(writable=not read_only), stream=streams.foreign(interface.get("stream"))
        )

    def to_host(self, array: Any) -> Array:
        found = self.view(array, "", "")
        return fetch(found.address, found.form.shape, found.form.dtype)


DeviceLibrary.fallback = ExportedArrays.instance
