"""The same as scenarios.py, for results and scratch space."""

import gc
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pycuda.driver as cuda
from pycuda import gpuarray
from pytest import raises  # noqa: PT013

import pycudaops
from pycudaops import GaussianPool, KernelRegistry, NearestUpsample, Warp
from pycudaops.flow import Flow
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.launch.launcher import Launcher
from pycudaops.runtime.memory import dlpack
from tests.runtime.scenario_tools import (
    POOL,
    SCRATCH_USER,
    STUB,
    X,
    allocated,
    exported,
    pool_once,
    set_stub,
    steps,
    verify,
)


def results_come_from_a_pool():
    slow = """
    extern "C" __global__ void late_copy(const float* from, float* to) {
        for (long long start = clock64(); clock64() - start < 200'000'000;) {}
        to[threadIdx.x] = __ldcv(from + threadIdx.x);
    }"""
    with KernelRegistry() as registry:
        x, zeros, copy = gpuarray.to_gpu(X), gpuarray.to_gpu(0 * X), gpuarray.empty((2, 3, 4, 4), X.dtype)
        assert len({int(POOL.fprop(x).gpudata) for _ in range(20)}) == 4
        held = STUB and allocated()
        # A block that a kernel on a stream of the user's will read is lent again, but not written before that.
        y, late_copy, side = POOL.fprop(x), registry.kernel_from_source(slow, "late_copy"), cuda.Stream(1)
        cuda.Context.synchronize()
        late_copy(address := int(y.gpudata), int(copy.gpudata), grid=1, block=copy.size, stream=side)
        del y

        def lend_it_again():
            assert address in [int(POOL.fprop(zeros).gpudata) for _ in range(4)]

        if STUB:
            assert "record context 0;wait 0;launch 0;" in steps(lend_it_again)
        else:
            lend_it_again()
        side.synchronize()
        verify(copy, POOL.fprop(X))
    assert not STUB or held > allocated() == 2 * X.nbytes + copy.nbytes


def the_pool_gives_way():
    """Idle blocks are freed when one of our allocations would fail."""
    with KernelRegistry():
        x = gpuarray.to_gpu(X)
        (holder := NearestUpsample(120)).fprop(x)  # 22 MB
        NearestUpsample(100).fprop(x, out=(kept := gpuarray.empty((2, 3, 800, 800), X.dtype)))
        ballast = cuda.mem_alloc(cuda.mem_get_info()[0] - 12 * 2**20) if STUB else None
        assert NearestUpsample(100).fprop(x).shape == kept.shape
        del ballast, holder


def idle_memory_is_limited():
    with KernelRegistry():
        x = gpuarray.to_gpu(X)
        layer = NearestUpsample(20)
        results = [layer.fprop(x) for _ in range(12)]
        del results
        limit = int(os.environ["PYCUDAOPS_POOL_MB"]) * 10**6
        assert min(limit, 1) <= allocated() - X.nbytes <= limit


def an_input_lends_its_allocator():
    from pycuda.tools import DeviceMemoryPool

    with KernelRegistry():
        y = POOL.fprop(x := gpuarray.to_gpu(X, allocator=(own := DeviceMemoryPool()).allocate))
        assert own.active_blocks == 2
        verify(y, POOL.fprop(X))
        del x, y
        own.stop_holding()


def results_are_dropped_anywhere():
    with KernelRegistry():
        x = gpuarray.to_gpu(X)
    results = [POOL.fprop(x) for _ in range(64)]
    addresses = {int(y.gpudata) for y in results}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: results.pop().shape, range(64)))
    globals()["kept_until_exit"] = again = [POOL.fprop(x) for _ in range(64)]
    assert {int(y.gpudata) for y in again} == addresses
    del again[:32]


def results_are_dropped_in_a_cycle():
    """The collector finalizes all that only a cycle holds, and a block that goes back to the pool must outlive that."""
    with KernelRegistry():
        x = gpuarray.to_gpu(X)
        cycle = [POOL.fprop(x) for _ in range(8)]
        cycle.append(cycle)
        held = STUB and allocated()
        del cycle
        gc.collect()
        assert not STUB or allocated() == held
        # If the driver had got the blocks, it would give their addresses to these.
        bystanders = [gpuarray.to_gpu(np.ones(128, np.float32)) for _ in range(8)]
        for y in [POOL.fprop(x) for _ in range(8)]:
            verify(y, POOL.fprop(X))
        assert all((each.get() == 1).all() for each in bystanders)

        # Nothing stays behind if the layer goes with them.
        held, cycle = STUB and allocated(), [NearestUpsample(5)]
        cycle += [cycle, cycle[0].fprop(x)]
        idle = Gpu.default()._results.idle_bytes
        del cycle
        gc.collect()
        assert (STUB and allocated(), Gpu.default()._results.idle_bytes) == (held, idle)


def out_of_memory():
    with KernelRegistry():
        x = gpuarray.to_gpu(X)
        with raises(pycudaops.Error, match=r"15,360,000,000,000 bytes wanted, [\d,]+ of [\d,]+ free"):
            NearestUpsample(100_000).fprop(x)
    pool_once()


def scratch_is_reused_and_released():
    layer = GaussianPool(*SCRATCH_USER)
    with KernelRegistry():
        x, y = gpuarray.to_gpu(X), gpuarray.to_gpu(X)
        layer.fprop(x, out=y)
        held = STUB and allocated()
        verify(layer.fprop(x, out=y), layer.fprop(X))
        assert not STUB or allocated() == held > 2 * X.nbytes
    assert not STUB or allocated() == 2 * X.nbytes


def dropped_plans_need_no_collector():
    """Training loops often turn the cycle collector off."""

    def plans_alive():
        return sum(type(each) is Launcher for each in gc.get_objects())

    gc.disable()
    with KernelRegistry():
        x, layer, op = gpuarray.to_gpu(X), GaussianPool(3, 2, 1), NearestUpsample().op
        layer.fprop(x), op(x)
        assert plans_alive() == 2
        del layer
        assert plans_alive() == 1
        del op
        assert plans_alive() == 0


def memory_goes_with_its_last_user():
    gc.disable()
    with KernelRegistry():
        x = gpuarray.to_gpu(X)
    small, large = GaussianPool(*SCRATCH_USER), GaussianPool(*SCRATCH_USER)
    small.fprop(first := exported(x, shape=(1, 3, 8, 8), strides=None))
    result = large.fprop(x)
    large.fprop(x)
    del large
    with_one_result = allocated()
    del result
    assert with_one_result > allocated()
    small.fprop(first)
    del small
    assert allocated() == X.nbytes

    flow, frame = Flow(quality="fast", device="gpu"), np.zeros((64, 64), np.uint8)
    flow.estimate(frame, frame)
    assert allocated() > X.nbytes
    del flow
    assert allocated() == X.nbytes


def a_graph_owns_its_scratch():
    with KernelRegistry():
        x, y, layer = gpuarray.to_gpu(X), gpuarray.to_gpu(X), GaussianPool(*SCRATCH_USER)
        set_stub("capturing", 7)
        own = steps(layer.fprop, exported(x, stream=7), out=exported(y, stream=7))
        assert re.fullmatch("allocate 7;(launch 7;)+free 7;", own)
        drawn_in = steps(layer.fprop, exported(x, stream=8), out=exported(y, stream=7))
        assert re.fullmatch("allocate 7;record 7;wait 8;(launch 8;)+record 8;wait 7;free 7;", drawn_in)
        assert allocated() == 2 * X.nbytes


def a_result_is_what_pycuda_would_make():
    with KernelRegistry():
        for shape in ((2, 3, 8, 8), (1, 1, 1, 1), (0, 3, 2, 2)):
            y, theirs = NearestUpsample(1).fprop(x := gpuarray.empty(shape, X.dtype)), vars(gpuarray.empty_like(x))
            assert {name: getattr(y, name) for name in theirs} | {"gpudata": 0} == theirs | {"gpudata": 0}


def an_empty_result_exports_no_address():
    with KernelRegistry():
        x = gpuarray.to_gpu(X)
        for y in (POOL.fprop(gpuarray.to_gpu(X[:0])), POOL.fprop(x)):
            tensor, _ = dlpack._open(capsule := y.__dlpack__())
            assert (tensor.data, tensor.device_type, tensor.shape[0]) == (y.gpudata, dlpack.CUDA, len(y))
            del capsule


def kept_arrays_are_ordered_with_the_next_call():
    """`cupy` here is a stand-in, whose current stream is a plain number."""
    current = SimpleNamespace(ptr=7)

    class Array:
        flags, itemsize = SimpleNamespace(c_contiguous=True), 4

        def __init__(self, shape, dtype):
            self.shape, self.dtype, self.memory = shape, np.dtype(dtype), gpuarray.empty(shape, dtype)
            self.data = SimpleNamespace(ptr=int(self.memory.gpudata), device_id=0)

    module = SimpleNamespace(
        get_current_stream=lambda _: SimpleNamespace(**vars(current)), Device=lambda _: nullcontext()
    )
    sys.modules["cupy"] = SimpleNamespace(ndarray=Array, empty=Array, cuda=module)
    with KernelRegistry():
        layer, x, flow = Warp(), Array(X.shape, X.dtype), Array((2, 2, 8, 8), X.dtype)
        layer.fprop(x, flow)
        assert steps(layer.bprop, x, wanted=["flow"]) == "launch 7;"
        current.ptr = 8
        assert steps(layer.bprop, x, wanted=["flow"]) == "record 7;wait 8;launch 8;record 8;wait 7;"
        set_stub("capturing", 8)
        assert steps(layer.bprop, x, wanted=["flow"]) == "launch 8;"
        set_stub("capturing", 0)

        motions = Flow(quality="fast").over([Array((64, 64), np.float32)] * 3)
        assert "wait" not in steps(next, motions)
        current.ptr = 9
        assert "record 9;wait 8;launch 8;" in (log := steps(next, motions))
        assert log.endswith("record 8;wait 9;")
        del motions


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    gc.collect()
