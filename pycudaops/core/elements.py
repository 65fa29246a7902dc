"""The element types that layers accept, and how NumPy and the kernels each name and sum them."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float", "float64": "double"}
"""NumPy's name for each floating type, and CUDA's. NumPy knows bfloat16 through ml_dtypes."""

INDEX_TYPES = {"int32": "int", "int64": "long long"}

UNSIGNED_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}
"""For kernels that only move elements: CUDA's unsigned type of each size."""


@lru_cache(maxsize=64)  # `dtype.name` takes microseconds.
def is_float(dtype: DType) -> bool:
    return dtype.name in FLOAT_TYPES and dtype.isnative


def sum_type(dtype: DType) -> DType:
    """Return the type in which values of `dtype` are added up."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
