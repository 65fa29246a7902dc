"""Layers as JAX functions, which work under `jit`, `grad`, `vmap`, `scan` and `checkpoint`."""

from pycudaops.core.extras import needs_extra

with needs_extra("jax", "pycudaops.interop.jax"):
    from pycudaops.interop.jax.function import function_for

__all__ = ["function_for"]
