"""Programs that each need a process of their own: `python scenarios.py NAME`. They print nothing when all is well."""

import ctypes
import faulthandler
import gc
import io
import multiprocessing
import os
import re
import signal
import struct
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pycuda.driver as cuda
from pycuda import gpuarray
from pytest import raises  # noqa: PT013

import pycudaops
from pycudaops import GaussianPool, KernelRegistry, NearestUpsample
from pycudaops.extend import divisor
from pycudaops.legacy import GaussianPoolGPU
from pycudaops.matching import Matcher
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.cuda.context import primary_wrapper
from pycudaops.runtime.gpu import Gpu
from tests.runtime.scenario_tools import (
    DRIVER,
    POOL,
    SCALE_SOURCE,
    SCRATCH_USER,
    STUB,
    X,
    allocated,
    counter,
    exported,
    in_thread,
    pool_once,
    set_stub,
    stack,
    steps,
    stub_log,
    verify,
)

WILD_WRITE = 'extern "C" __global__ void wild(float* to) { *to = 1; }'


def nesting():
    cuda.init()
    before = stack()
    with KernelRegistry() as registry:
        inside = stack()
        with raises(KeyError), registry, KernelRegistry(0):
            raise KeyError
        assert stack() == inside != before
    assert stack() == before
    with raises(KeyError), KernelRegistry():  # noqa: PT012
        other = cuda.Device(0).make_context()
        raise KeyError
    assert stack() == before
    other.detach()


def arrays_outlive_the_with():
    with KernelRegistry():
        x, empty = gpuarray.to_gpu(X), gpuarray.to_gpu(X[:0])
    before = stack()
    y = POOL.fprop(x)
    assert POOL.fprop(empty).shape == (0, 3, 4, 4)
    assert stack() == before
    with KernelRegistry():
        verify(y, POOL.fprop(X))


def autoinit():
    import pycuda.autoinit

    x, before = gpuarray.to_gpu(X), stack()
    y = in_thread(lambda: POOL.fprop(x))  # The first call, in a thread that has no context.
    with KernelRegistry():
        assert stack() == before
        verify(y, POOL.fprop(X))
    globals()["kept_until_exit"] = y, pycuda.autoinit


def another_library_replaces_the_current_context():
    import pycuda.autoinit

    x = gpuarray.to_gpu(X)
    libcuda.replace_context(primary_wrapper(0).handle)  # as cudaSetDevice does
    before = stack()
    y = POOL.fprop(x)
    assert stack() == before
    libcuda.replace_context(pycuda.autoinit.context.handle)
    verify(y, POOL.fprop(X))


def primary_context_first_seen_in_a_thread():
    import pycuda.autoprimaryctx  # noqa: F401

    x = gpuarray.to_gpu(X)
    verify(in_thread(lambda: POOL.fprop(x)), POOL.fprop(X))
    pool_once()


def context_destroyed_and_made_again():
    cuda.init()
    stale = []
    for _ in range(3):
        context = cuda.Device(0).make_context()
        x = gpuarray.to_gpu(X)
        stale[:] = [POOL.fprop(x)]  # Dropping the last context's result must not free this one's memory.
        verify(stale[0], POOL.fprop(X))
        verify(GaussianPool(*SCRATCH_USER).fprop(x), GaussianPool(*SCRATCH_USER).fprop(X))
        context.pop()
        context.detach()
    with raises(pycudaops.Error, match="no live context"):
        POOL.fprop(x)


def arrays_of_a_context_that_is_not_current():
    cuda.init()
    context = cuda.Device(0).make_context()
    x = gpuarray.to_gpu(X)
    context.pop()
    with KernelRegistry():
        before = stack()
        y = POOL.fprop(x)
        assert stack() == before
        with raises(ValueError, match="must all be in one"):
            POOL.fprop(x, out=gpuarray.empty(y.shape, y.dtype))
    context.push()
    verify(y, POOL.fprop(X))
    context.pop()
    context.detach()
    assert not STUB or allocated() == 0


def worker_makes_the_first_call():
    y = in_thread(pool_once)
    del y
    assert not STUB or allocated() == 0
    with KernelRegistry():
        globals()["kept_until_exit"] = gpuarray.to_gpu(X), in_thread(pool_once)


def threads_share_a_layer():
    barrier = threading.Barrier(8)

    def work(_):
        barrier.wait()
        return pool_once()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert not STUB or (counter("modules"), counter("launches"), allocated()) == (1, 8, 0)


def result_outlives_our_modules():
    sys.kept = list(sys.modules.values())  # Python then empties modules one by one, and this one after ours.
    globals()["kept_until_exit"] = in_thread(pool_once)


def uncaught_exception():
    with KernelRegistry():
        globals()["kept_until_exit"] = pool_once()
        raise KeyError("on purpose")


def _refused_after_fork(x):
    with raises(pycudaops.Error, match="spawn"):
        POOL.fprop(x)
    with raises(pycudaops.Error, match="spawn"), KernelRegistry():
        pass


def in_forked_child(target, *arguments):
    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about the driver's threads.
    child = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0


def fork():
    in_forked_child(pool_once)
    in_forked_child(_refused_after_fork, pool_once())


def auto_takes_the_cpu_after_a_fork():
    def match():
        image = np.random.default_rng(0).integers(256, size=(40, 40), dtype=np.uint8)
        with redirect_stderr(io.StringIO()) as said:
            assert len(Matcher().match(image, image))
        assert "using the CPU, since CUDA does not survive a fork" in said.getvalue()
        with raises(pycudaops.Error, match="spawn"):
            Matcher(device="gpu").match(image, image)

    pool_once()
    in_forked_child(match)


def interrupts():
    """Ctrl-C lands anywhere in calls that allocate, launch, copy and free outside a `with`, and then around one."""

    def interrupt(times, work):
        for delay in np.random.default_rng(0).uniform(1e-6, 1e-3, times):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    work()
                time.sleep(0.001)

    def calls():
        gpu.download(POOL.fprop(gpu.upload(X)))
        gpu.release_memory()

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda _: None  # Python reports an interrupt that lands in a finalizer, and goes on.
    gpu = Gpu.default()
    calls()
    before = stack()
    interrupt(1500, calls)
    assert stack() == before
    interrupt(500, lambda: KernelRegistry().__enter__().__exit__())
    pool_once()


def views():
    with KernelRegistry():
        x = gpuarray.to_gpu(X)
        for strided in (x[:, :, ::2], x.transpose((3, 2, 1, 0))):
            with raises(ValueError, match="must be C-contiguous. Copy it"):  # noqa: RUF043
                POOL.fprop(strided)
        verify(POOL.fprop(x[1:]), POOL.fprop(X[1:]))
        odd = gpuarray.GPUArray((1, 1, 1, 4), X.dtype, gpudata=int(x.gpudata) + 4, strides=(16, 16, -16, 4), base=x)
        verify(POOL.fprop(odd), POOL.fprop(X[:1, :1, :1, 1:5]))


def neon_tensors():
    """A stand-in for NervanaGPU: its own context and stream, and flat tensors with no flags."""
    cuda.init()
    context = cuda.Device(0).make_context()
    backend, pool = SimpleNamespace(stream=cuda.Stream()), GaussianPoolGPU(8, 2, 3, 8, 3, 3, 2, 2, 1, 1, 0, 0)
    x, y = gpuarray.to_gpu(X.reshape(-1, 8)), gpuarray.empty((6, 8), X.dtype)
    tensors = [
        SimpleNamespace(gpudata=data, shape=array.shape, dtype=np.float32, is_contiguous=True, backend=backend)
        for array, data in ((x, x.gpudata), (y, int(y.gpudata)))
    ]
    pool.fprop(*tensors)
    assert not STUB or counter("stream") == backend.stream.handle
    backend.stream.synchronize()
    verify(y, pool.fprop(X.reshape(-1, 8), np.empty((6, 8), X.dtype)))
    tensors[0].is_contiguous, tensors[0].strides = False, (16, 1)
    with raises(ValueError, match="C-contiguous"):
        pool.fprop(*tensors)
    context.pop()


def exported_arrays():
    with KernelRegistry():
        x, out = gpuarray.to_gpu(X), gpuarray.empty((2, 3, 4, 4), X.dtype)
        y = POOL.fprop(exported(x, data=(int(x.gpudata), True)))
        assert isinstance(y, gpuarray.GPUArray)
        verify(y, POOL.fprop(X))
        given = exported(out)
        assert POOL.fprop(x, out=given) is given
        verify(out, POOL.fprop(X))
        verify(POOL.fprop(exported(x, shape=(1, 1, 1, 4), strides=(16, 16, -16, 4))), POOL.fprop(X[:1, :1, :1, :4]))
        assert POOL.fprop(exported(x, shape=(0, 3, 8, 8), data=(0, False), strides=None)).shape == (0, 3, 4, 4)
        for error, message, source, target in [
            (ValueError, "out is read-only.*Give a copy", x, exported(out, data=(int(out.gpudata), True))),
            (ValueError, "x has a mask.*Fill in", exported(x, mask=x), None),
            (ValueError, "C-contiguous. Copy it", exported(x[:, :, ::2]), None),
            (ValueError, "must be aligned", exported(x, data=(int(x.gpudata) + 2, False)), None),
            (TypeError, "x has type >f4", exported(x, typestr=">f4"), None),
            (TypeError, "out is on the host and x is on a device.*Copy one", exported(x), X[:, :, :4, :4].copy()),
            (TypeError, "x is a SimpleNamespace", SimpleNamespace(), None),
        ]:
            with raises(error, match=f"GaussianPool: .*{message}"):
                POOL.fprop(source, out=target)


def foreign_streams():
    with KernelRegistry() as registry:
        x, out = gpuarray.to_gpu(X), gpuarray.empty((2, 3, 4, 4), X.dtype)
        for default in (None, 1):
            assert steps(POOL.fprop, exported(x, stream=default), out=out) == "launch 0;"
        assert steps(POOL.fprop, exported(x, stream=7), out=exported(out, stream=7)) == "launch 7;"
        scale = registry.kernel(SCALE_SOURCE, "scale", defines={"T": "float"})
        assert steps(scale, exported(x, stream=7), np.float16(2), bytes(16), 1, 1, grid=1, block=1) == "launch 7;"
        # A new result is a GPUArray, which will be used on the default stream.
        assert steps(POOL.fprop, exported(x, stream=7)) == "record 0;wait 7;launch 7;record 7;wait 0;"

        # DLPack orders a reader's stream after a result, but says nothing of when an input's memory is reused.
        y = POOL.fprop(x)
        assert steps(y.__dlpack__, stream=9) == "record 0;wait 9;"
        borrowed = SimpleNamespace(__dlpack__=y.__dlpack__, __dlpack_device__=y.__dlpack_device__)
        assert steps(NearestUpsample().fprop, borrowed) == "launch 0;synchronize 0;"
        assert NearestUpsample().fprop(borrowed).shape == X.shape
        assert y.__cuda_array_interface__["stream"] == 1  # the default one

        layer, same = GaussianPool(*SCRATCH_USER), gpuarray.empty_like(x)

        def scratch_after(stream):
            layer.fprop(exported(x, stream=stream), out=same)
            return allocated()

        assert scratch_after(7) == scratch_after(7) < scratch_after(8)
        assert scratch_after(2) < in_thread(lambda: scratch_after(2))  # Each thread has its own stream 2.
        assert len({scratch_after(stream) for stream in range(10**6, 10**6 + 600)}) <= 256


def memory_that_no_context_owns():
    with KernelRegistry(1):
        x = gpuarray.to_gpu(X)
    ctypes.c_void_p.in_dll(DRIVER, "stub_mapped").value = int(x.gpudata)
    y = POOL.fprop(exported(x))
    assert libcuda.pointer_device(int(y.gpudata)) == 1


def own_kernel():
    with KernelRegistry() as registry:
        scale = registry.kernel(SCALE_SOURCE, "scale", defines={"T": "float"})
        x = gpuarray.to_gpu(X)
        shift = np.array((3, 0.5), np.dtype([("whole", "i4"), ("part", "f8")], align=True))[()]
        good = [x, np.float16(2), shift, -1, X.size]
        scale(*good, grid=np.int64(2), block=(256,), shared_bytes=50_000)
        verify(x, 2 * X + 2.5)
        if STUB:
            packed = struct.pack("=Qe6x16siI", int(x.gpudata), 2, shift.tobytes(), -1, X.size)
            assert bytes((ctypes.c_char * len(packed)).in_dll(DRIVER, "stub_arguments")) == packed
        for position, bad, error in [
            (0, X, TypeError),
            (0, gpuarray.to_gpu(X.astype(np.float64)), TypeError),
            (1, np.float32(2), TypeError),
            (3, 1.5, TypeError),
            (4, 2**32, ValueError),
            (4, x, TypeError),
        ]:
            with raises(error, match=f"scale: argument {position + 1} is"):
                scale(*good[:position], bad, *good[position + 1 :], grid=2, block=256)
        with raises(TypeError, match="takes 5 arguments, but got 1"):
            scale(x, grid=1, block=1)
        with raises(ValueError, match="grid is 0"):
            scale(*good, grid=0, block=1)
        with raises(pycudaops.Error, match="scale<<<"):
            scale(*good, grid=1, block=2048)
        with raises(ValueError, match=r"\['scale'\]"):
            registry.kernel(SCALE_SOURCE, "scael", defines={"T": "float"})


def pointers_have_types():
    text = """
    #include <cuda_fp16.h>
    #define T float
    #define N 2
    struct Pair { T x, y; };
    extern "C" __global__ void touch(const POINTEE* __restrict__ data, Pair unused) {}
    """
    types = ("float16", "float32", "float64", "complex64", "int32", "uint8")
    takes = {"T": ["float32", "complex64"], "float4": ["float32", "complex64"], "half2": ["float16"]}
    takes |= {"unsigned": ["float32", "int32"], **dict.fromkeys(("void", "char", "Pair", "uint4"), types)}
    with KernelRegistry() as registry:
        arrays = {dtype: gpuarray.to_gpu(np.zeros(8, dtype)) for dtype in types}
        for pointee, allowed in takes.items():
            kernel = registry.kernel_from_source(text, "touch", defines={"POINTEE": pointee})
            for dtype in (allowed[0], *types):  # The first call opens the warm path.
                with nullcontext() if dtype in allowed else raises(TypeError, match=f"1 is an array of {dtype}, but"):
                    kernel(arrays[dtype], bytes(8), grid=1, block=1)
            kernel(int(arrays["uint8"].gpudata), bytes(8), grid=1, block=1)
        for standard in ("-std=c++14", "-std=c++11"):
            older = registry.kernel_from_source(text, "touch", defines={"POINTEE": "T"}, options=[standard])
            older(arrays["float32"], bytes(8), grid=1, block=1)


def a_source_asks_for_its_cards_own_instructions():
    text = 'extern "C" __global__ void fence(int* done) { asm volatile("wgmma.fence.sync.aligned;"); *done = 1; }'
    with KernelRegistry() as registry:
        if Gpu.default().limits.architecture != 90:
            return
        for options in (["-arch=sm_90a"], ["-gencode", "arch=compute_90a,code=sm_90a"]):
            fence = registry.kernel_from_source(text, "fence", options=options)
            fence(done := gpuarray.to_gpu(np.zeros(1, np.int32)), grid=1, block=128)
            verify(done, np.ones(1))
        with raises(pycudaops.Error, match="asks for the instructions of sm_100a, but this card is sm_90"):
            registry.kernel_from_source(text, "fence", options=["-arch=sm_100a"])


def a_kernel_faults():
    with KernelRegistry() as registry:
        x, wild = gpuarray.to_gpu(X), registry.kernel_from_source(WILD_WRITE, "wild")
        y = POOL.fprop(x)
        sys.kept = x  # PyCUDA would warn that it cannot free it.
        wild(0x10, grid=1, block=1)
        if STUB:
            set_stub("faulted", 1)
        else:
            assert DRIVER.cuCtxSynchronize() == 700
        for call in (partial(POOL.fprop, x, out=y), partial(POOL.fprop, x), partial(wild, y, grid=1, block=1)):
            with raises(pycudaops.Error, match="illegal memory access"):
                call()
        with raises(pycudaops.Error, match="illegal memory access"):
            NearestUpsample(9).fprop(x)
    sys.stdout.flush()
    os._exit(0)


def nothing_blocks_with_the_gil():
    """A host callback in Python that is still queued would then wait for us, and we for it."""
    with KernelRegistry() as registry:
        x = gpuarray.to_gpu(X)
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: [time.sleep(0.01) for _ in range(400)] and None)
        if STUB:
            set_stub("blocked_with_gil", 0)
        else:
            faulthandler.dump_traceback_later(90, exit=True)

        def behind_a_callback(work):
            assert STUB or not DRIVER.cuLaunchHostFunc(None, callback, None)
            work()

        behind_a_callback(lambda: registry.kernel_from_source(f"{WILD_WRITE} // {time.time()}", "wild"))
        behind_a_callback(lambda: [POOL.fprop(x) for _ in range(3000)])  # This fills the driver's queue.
        behind_a_callback(lambda: GaussianPool(*SCRATCH_USER).fprop(exported(x, stream=2)))
        Gpu.default().free_bytes(), Gpu.default().release_memory(), Gpu.default().wait(0)
        assert not STUB or counter("blocked_with_gil") == 0


def an_upload_has_read_its_source_when_it_returns():
    with KernelRegistry():
        gpu = Gpu.default()
        for is_locked in (False, True):
            source = X.copy() if STUB or not is_locked else cuda.pagelocked_empty_like(X)
            source[...] = X
            if STUB:
                set_stub("page_locked", source.ctypes.data * is_locked)
            busy = [POOL.fprop(x) for x in [gpu.upload(X)] * 200]
            uploaded = gpu.upload(source)
            assert not STUB or stub_log().value.endswith(b"synchronize 0;") == is_locked
            source[...] = 0
            assert gpu.download(uploaded).tobytes() == X.tobytes()
            del busy


def a_download_waits_for_earlier_work_only():
    with KernelRegistry():
        gpu = Gpu.default()
        y = POOL.fprop(gpu.upload(X))
        expected, download = gpu.download(y), gpu.downloader()
        if STUB:
            assert re.search(rb"record 0;wait \d{4};$", stub_log().value), stub_log().value
        assert in_thread(lambda: download(y)).tobytes() == expected.tobytes()


def host_arrays_go_to_the_threads_device():
    def device():
        with KernelRegistry():
            assert Gpu.default().context.ordinal == libcuda.current_device()
        return Gpu.default().context.ordinal

    assert device() == 0
    os.environ["CUDA_DEVICE"] = "1"
    assert device() == 1
    for bad in ("2", "one"):
        os.environ["CUDA_DEVICE"] = bad
        with raises(ValueError, match=f"CUDA_DEVICE is '{bad}', but must be the number of a device, below 2"):
            device()
    os.environ["CUDA_DEVICE"] = "0"
    libcuda.replace_context(primary_wrapper(1).handle)  # as torch.cuda.set_device does
    assert (device(), in_thread(device)) == (1, 0)


def kernel_from_a_string():
    (folder := Path("my headers")).mkdir()
    (folder / "extra.h").write_text("constexpr unsigned kExtra = EXTRA;\n")
    text = """
    #include "divide.cuh"
    #include <extra.h>
    extern "C" __global__ void quotients(unsigned* n, Divisor d) {
        n[threadIdx.x] = divide(n[threadIdx.x], d) + kExtra;
    }
    """
    numbers = np.array([0, 6, 7, 2**31, 2**32 - 1], np.uint32)
    with KernelRegistry() as registry:
        for extra in (1, 2):
            kernel = registry.kernel_from_source(text, "quotients", include_dirs=[folder], options=[f"-DEXTRA={extra}"])
            kernel(array := gpuarray.to_gpu(numbers), divisor(7), grid=1, block=len(numbers))
            verify(array, numbers // 7 + extra)
        with raises(pycudaops.Error, match=r"<source>[:(]3.*extra\.h"):
            registry.kernel_from_source(text, "quotients")


def edited_files():
    source, header = Path("my $(kernels), é.cu"), Path("a header.h")
    source.write_text('#include "a header.h"\nextern "C" __global__ void put(int* out, NUMBER n) { *out = n; }\n')
    header.write_text("using NUMBER = float;\n")
    with KernelRegistry() as registry:
        out = gpuarray.empty(1, np.int32)
        registry.kernel(source, "put")(out, 7.5, grid=1, block=1)
        verify(out, np.array([7]))
        stamp = header.stat()
        header.write_text("using NUMBER = short;\n")
        os.utime(header, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        with raises(TypeError, match="16-bit integer"):
            registry.kernel(source, "put")(out, 7.5, grid=1, block=1)
        header.write_text("\n\nusing NUMBER = nonsense;\n")
        with raises(pycudaops.Error, match=r"a header.h\(3\)"):
            registry.kernel(source, "put")
        source.write_text('#include "absent.h"\n')
        with raises(pycudaops.Error, match=r"é.cu[:(]1.*absent.h"):
            registry.kernel(source, "put")


def hostile_options():
    with KernelRegistry() as registry:
        for defines in ({"T": "$(touch owned)"}, {"T": "a,b"}, {"T; touch owned": 1}, {"T": "int -o x"}, {"T": "a\n"}):
            with raises(ValueError, match="KernelRegistry: define"):
                registry.kernel(SCALE_SOURCE, "scale", defines=defines)
        for option in ("-O3; touch owned", "$(touch owned)", "-DA=`touch owned`", "-O3 -G", "-DA='b'", "-O3\n", ""):
            with raises(ValueError, match="KernelRegistry: options"):
                registry.kernel(SCALE_SOURCE, "scale", options=[option])
        for name in ("$(touch owned)", "a;touch owned", "a,b", 'a"b'):
            Path(name).mkdir()
            with raises(ValueError, match="KernelRegistry: include_dirs"):
                registry.kernel_from_source("", "scale", include_dirs=[name])
        with raises(TypeError, match="options is '-O3', but must be a list"):
            registry.kernel(SCALE_SOURCE, "scale", options="-O3")
        for path in ("absent.cu", 'a"b.cu'):
            with raises(ValueError, match="KernelRegistry: path"):
                registry.kernel(path, "scale")
    assert not Path("owned").exists()


def two_devices():
    with KernelRegistry(0):
        x = gpuarray.to_gpu(X)
        with KernelRegistry(1):
            assert cuda.Context.get_device().name() == "Stub card 1"
            out = gpuarray.empty((2, 3, 4, 4), X.dtype)
            verify(POOL.fprop(x), POOL.fprop(X))
    with raises(ValueError, match=r"Stub card 0 and .* Stub card 1"):
        POOL.fprop(x, out=out)
    with raises(ValueError, match=r"Stub card 0 and .* Stub card 1.*Copy them"):
        POOL.fprop(exported(x), out=exported(out))
    with raises(ValueError, match="device is 2, but must be below 2"), KernelRegistry(2):
        pass


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    gc.collect()
