"""Element types: what NumPy and the kernels call them, and what they are accumulated in."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float", "float64": "double"}
"""NumPy's name for each floating type, and CUDA's. NumPy knows bfloat16 through ml_dtypes."""

_INTEGER_TYPES = {8: "char", 16: "short", 32: "int", 64: "long long"}

CUDA_TYPES = {
    **FLOAT_TYPES,
    **{f"int{bits}": f"signed {name}" for bits, name in _INTEGER_TYPES.items()},
    **{f"uint{bits}": f"unsigned {name}" for bits, name in _INTEGER_TYPES.items()},
    "bool": "bool",
}


@lru_cache(maxsize=64)  # `dtype.name` takes microseconds.
def is_float(dtype: DType) -> bool:
    return dtype.name in FLOAT_TYPES and dtype.isnative


@lru_cache(maxsize=64)
def accumulator_type(dtype: DType) -> DType:
    """Return the type in which values of `dtype` are added up: `AccumulatorOf` in cuda/include/elements.cuh."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


@lru_cache(maxsize=64)
def bits_type(dtype: DType) -> DType:
    """Return the unsigned integer of the same size, for kernels that only move elements."""
    return np.dtype(f"u{dtype.itemsize}")
