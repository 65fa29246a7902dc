"""DLPack in both directions. Unlike JAX's `__cuda_array_interface__`, it orders streams and has bfloat16."""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import DType, Shape, bits_type
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.cuda.context import Context

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # of DLDeviceType
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}  # by DLDataTypeCode
_READ_ONLY = 1
_NO_ORDERING = -1


class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("type_bits", c_uint8),
        ("type_lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _open(capsule: object) -> tuple[_Tensor, bool]:
    """Return the tensor in a capsule, and whether it is known to be writable. Before DLPack 1.0 that is never said."""
    address = _capsule_pointer(capsule, name := _capsule_name(capsule))
    if name == b"dltensor":
        return _Tensor.from_address(address), False
    versioned = _VersionedTensor.from_address(address)
    return versioned.tensor, not versioned.flags & _READ_ONLY


class Borrowed(NamedTuple):
    capsule: object  # which keeps the memory
    address: int
    shape: Shape
    strides: Shape | None  # in bytes
    dtype: DType
    writable: bool


def borrow(array: Any, name: str) -> Borrowed:
    """Take an array that is on a GPU. Its library makes the default stream wait until the array has been computed."""
    import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)

    try:
        capsule = array.__dlpack__(stream=libcuda.LEGACY_STREAM, max_version=(1, 0))
    except TypeError:  # This is how the standard has us find a library older than 1.0.
        capsule = array.__dlpack__(stream=libcuda.LEGACY_STREAM)
    tensor, writable = _open(capsule)
    kind = _TYPE_NAMES.get(tensor.type_code)
    type_name = kind if kind == "bool" else f"{kind}{tensor.type_bits}"
    if type_name not in np.sctypeDict or tensor.type_lanes != 1 or tensor.type_bits < 8:
        raise TypeError(f"{name} has type {getattr(array, 'dtype', type_name)}, but must have one that NumPy also has")
    dtype, shape = np.dtype(type_name), tuple(tensor.shape[: tensor.ndim])
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return Borrowed(capsule, (tensor.data or 0) + tensor.byte_offset, shape, strides, dtype, writable)


class _AsIfOnHost:
    """Shows NumPy an array's address and layout, and keeps the array."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.__array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "strides": array.strides if array.size else None,
            "typestr": (bits_type(array.dtype) if array.dtype.name == "bfloat16" else array.dtype).str,
            "data": (int(array.gpudata), False) if array.size else bytearray(),
        }


def export(array: Any, context: Context, reader: int | None) -> object:
    """Return a capsule of a `GPUArray`, and make the `reader`'s stream wait for the default one."""
    if reader not in (None, 0, libcuda.LEGACY_STREAM, _NO_ORDERING):
        context.call(libcuda.order, [0], [reader])
    # NumPy builds the capsule without reading the memory, and its deleter is safe to call from any thread.
    capsule = np.asarray(_AsIfOnHost(array)).__dlpack__()
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = CUDA, context.ordinal
    tensor.type_code = next(code for code, kind in _TYPE_NAMES.items() if array.dtype.name.startswith(kind))
    if not array.size:
        tensor.data = None
    return capsule
