"""What the scenarios share. They run over the stub driver, where kernels are only counted, and over the real one."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pycuda.driver as cuda
from pycuda import gpuarray

from pycudaops import GaussianPool, KernelRegistry
from pycudaops.runtime.cuda import libcuda

DRIVER = ctypes.CDLL("libcuda.so.1")
STUB = hasattr(DRIVER, "stub_depth")
X = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)
POOL = GaussianPool(3, 2, 1)
SCRATCH_USER = 131, 1, 65  # Such a wide window takes two passes.
SCALE_SOURCE = Path(__file__).with_name("scale.cu")


def counter(name):
    return ctypes.c_long.in_dll(DRIVER, f"stub_{name}").value


def allocated():
    """Bytes of arrays and scratch. The runtime also keeps one byte in each context."""
    return counter("bytes") // 4 * 4


def stack():
    wrapper = cuda.Context.get_current()
    return wrapper and wrapper.handle, libcuda.context_id(), STUB and DRIVER.stub_depth()


def verify(y, expected):
    assert y.shape == expected.shape
    if STUB:
        assert counter("launches")
    else:
        np.testing.assert_allclose(y.get(), expected, atol=1e-5)


def pool_once():
    with KernelRegistry():
        x = gpuarray.to_gpu(X)
        y = POOL.fprop(x)
        verify(y, POOL.fprop(X))
    return y


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def exported(array, **changes):
    """An array of an unknown library."""
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, base=array)


def set_stub(name, value):
    ctypes.c_long.in_dll(DRIVER, f"stub_{name}").value = value


def stub_log():
    return (ctypes.c_char * 4096).in_dll(DRIVER, "stub_log")


def steps(call, *arguments, **keywords):
    """Return what a call asks of the stub driver, whose streams are plain numbers."""
    log = stub_log()
    log.value = b""
    call(*arguments, **keywords)
    return log.value.decode()
