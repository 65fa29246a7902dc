"""JAX's arrays, which come through DLPack and are never written."""

import sys
from typing import Any

from pycudaops.runtime.arrays.base import View, is_kind_of
from pycudaops.runtime.arrays.exported import DLPackArrays


def _is_tracer(kind: type) -> bool:
    return "jax" in sys.modules and any(base.__name__ == "Tracer" for base in kind.__mro__)


class JaxArrays(DLPackArrays):
    def accepts(self, kind: type) -> bool:
        return is_kind_of(kind, "jax", "Array") or _is_tracer(kind)

    def on_device(self, array: Any) -> bool:
        return _is_tracer(type(array)) or super().on_device(array)

    def view(self, array: Any, name: str, writable: bool = False) -> View:
        if _is_tracer(type(array)):
            raise TypeError(
                f"{name} is being traced, but a bare layer takes only concrete arrays. "
                "Under jax.jit, jax.grad or jax.vmap, use pycudaops.interop.jax.function_for"
            )
        return super().view(array, name)


JAX = JaxArrays()
