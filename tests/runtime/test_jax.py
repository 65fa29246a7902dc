"""JAX's arrays, which name no stream. Each race here is one that `__cuda_array_interface__` alone would lose."""

import jax
import numpy as np
import pytest

from pycudaops import GaussianPool, NearestUpsample
from pycudaops.runtime.arrays import to_host
from pycudaops.testing.checks.compare import compare

X = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)
POOL = GaussianPool(3, 2, 1)


@pytest.fixture
def stall(cuda):
    """Keeps the default stream busy for a fifth of a second."""
    import torch

    POOL.fprop(jax.numpy.array(X))  # Compiling would give the race time to end.
    return lambda: torch.cuda._sleep(400_000_000)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_results_can_be_read_by_jax(dtype):
    y = POOL.fprop(jax.numpy.array(X, dtype))
    readers = [jax.numpy.asarray] if isinstance(y, np.ndarray) else [jax.numpy.asarray, jax.numpy.from_dlpack]
    for read in readers:
        assert compare(np.asarray(read(y)), POOL.fprop(X.astype(dtype))) <= 1


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_tracing_is_refused(transform):
    with pytest.raises(TypeError, match=r"GaussianPool: x is being traced, but a bare layer .*function_for"):
        transform(POOL.fprop)(jax.numpy.array(X))


def test_they_are_never_written():
    x = jax.numpy.array(X)
    with pytest.raises(ValueError, match="out is read-only"):
        NearestUpsample(1).fprop(x + 1, out=x)


def test_an_input_that_is_still_being_computed(stall):
    @jax.jit
    def slowly(x, matrix):
        for _ in range(30):
            matrix = jax.numpy.tanh(matrix @ matrix)
        return x * jax.numpy.sign(matrix[0, 0])

    matrix = jax.numpy.ones((4096, 4096))
    for scale in range(1, 6):
        assert compare(to_host(POOL.fprop(slowly(scale * X, matrix))), POOL.fprop(scale * X)) <= 1


def test_an_input_that_is_dropped_while_our_kernel_is_queued(stall):
    out = POOL.fprop(jax.numpy.array(X))
    for scale in range(1, 6):
        x = (jax.numpy.array(X) * scale).block_until_ready()
        stall()
        POOL.fprop(x, out=out)
        del x
        jax.block_until_ready([jax.numpy.full(X.shape, -1.0) for _ in range(8)])
        assert compare(to_host(out), POOL.fprop(scale * X)) <= 1


@pytest.mark.parametrize("read", ["asarray", "from_dlpack"])
def test_a_result_that_is_read_while_our_kernel_is_queued(stall, gpu, read):
    for scale in range(1, 6):
        for x in (jax.numpy.array(scale * X), gpu.upload(scale * X)):
            out = POOL.fprop(gpu.upload(0 * X))
            stall()
            doubled = getattr(jax.numpy, read)(POOL.fprop(x, out=out)) * 2
            assert compare(np.asarray(doubled), 2 * POOL.fprop(scale * X)) <= 1
