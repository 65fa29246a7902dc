"""Bare layers on PyTorch's and CuPy's arrays. Without a GPU, only PyTorch's CPU tensors are tested."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from math import prod
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import pycudaops
from pycudaops import Argsort, Backtrack, Error, GaussianPool, KernelRegistry, MergeMatches, NearestUpsample
from pycudaops.flow import Flow
from pycudaops.matching import Matcher
from pycudaops.runtime.arrays.pooled import restore_shortage
from pycudaops.runtime.cuda.context import Context
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.compare import compare
from pycudaops.testing.checks.kernels import check_case
from pycudaops.testing.declarations import all_declarations
from tests.planning import plan_of

X = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)
POOL, WIDE = GaussianPool(3, 2, 1), GaussianPool(131, 1, 65)
SLOW_CYCLES = 400_000_000


class Library:
    def window(self, array, start, shape):
        return array.reshape(-1)[start : start + prod(shape)].reshape(shape)


class Torch(Library):
    def __init__(self, device="cuda"):
        self.device = device

    def upload(self, host):
        bits = torch.tensor(np.ascontiguousarray(host).view(f"i{host.itemsize}"), device=self.device)
        return bits.view(getattr(torch, host.dtype.name))

    def download(self, tensor):
        bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy().copy()
        return bits.view(str(tensor.dtype).removeprefix("torch."))

    def side_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())

    def stall(self):
        torch.cuda._sleep(SLOW_CYCLES)

    def is_busy(self):
        return not torch.cuda.current_stream().query()

    def capture(self, work):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph.replay, work()


class CuPy(Library):
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        spin = 'extern "C" __global__ void spin(long long n) { for (auto t = clock64(); clock64() - t < n;) {} }'
        self.spin = self.cupy.RawKernel(spin, "spin")

    def upload(self, host):
        return self.cupy.array(host)

    def download(self, array):
        return array.get()

    def side_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def stall(self):
        self.spin((1,), (1,), (np.int64(SLOW_CYCLES),))

    def is_busy(self):
        return not self.cupy.cuda.get_current_stream().done

    def capture(self, work):
        with self.side_stream() as stream:
            stream.begin_capture()
            result = work()
            return stream.end_capture().launch, result


@pytest.fixture(params=[Torch, CuPy], ids=["torch", "cupy"])
def library(request, cuda):
    return request.param()


@pytest.mark.parametrize("layer", all_declarations())
def test_declared_cases_on_default_and_side_streams(layer, library):
    for case in list(all_declarations()[layer].cases())[::4]:
        assert check_case(case, [library]) <= 1, case
        with library.side_stream():
            assert check_case(case, [library]) <= 1, case


@pytest.mark.parametrize("layer", sorted(set(all_declarations()) - {"Matcher"}))
def test_declared_cases_on_cpu_tensors(layer):
    for case in list(all_declarations()[layer].cases())[::8]:
        assert check_case(case, [Torch("cpu")]) <= 1, case


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_results_are_tensors_like_the_input(dtype, torch_device):
    side, data = Torch(torch_device), X.astype(dtype)
    x = side.upload(data)
    values, indices = Argsort(2).fprop(x)
    assert (values.dtype, indices.dtype, values.device) == (x.dtype, torch.int32, x.device)
    assert compare(side.download(POOL.fprop(x)), POOL.fprop(data)) <= 1
    assert POOL.fprop(x[:0]).device == x.device
    with pytest.raises(ValueError, match="indices holds 9"):
        Argsort(2).bprop(values, indices=indices * 0 + 9, input_shape=x.shape)


@pytest.mark.parametrize("module", ["pycuda.gpuarray", "torch", "cupy"])
def test_a_library_that_another_thread_is_still_importing(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, ModuleType(module))
    assert MergeMatches(0, 4).fprop(X[0, :, :, :6], np.eye(3).tolist(), X[1, :, :, :6].copy()).shape == (3, 8, 6)


def test_gradients_are_never_lost_silently(torch_device):
    x = torch.tensor(X, device=torch_device, requires_grad=True)
    with pytest.raises(ValueError, match=r"x requires a gradient.*pycudaops.interop.torch, or give x.detach\(\)"):
        POOL.fprop(x)
    with torch.no_grad():
        saved = POOL.fprop(x)
    loss = (saved * x[..., :4, :4]).sum()
    POOL.fprop(x.detach(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert POOL.fprop(x + 1, out=torch.empty_like(saved)).min() > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.to_sparse(), r"layout torch.sparse_coo.*to_dense\(\)"),
        (lambda x: x.to("meta"), "x is on meta"),
        (lambda x: x.view(torch.complex32), "x has type"),
        (lambda x: x.int(), "x has type int32"),
    ],
)
def test_other_tensors_are_refused(change, message, torch_device):
    with pytest.raises(TypeError, match=f"GaussianPool: .*{message}"):
        POOL.fprop(change(torch.tensor(X, device=torch_device)))


def test_bad_device_arrays_say_what_to_do(library):
    x = library.upload(X)
    with pytest.raises(ValueError, match=r"C-contiguous. Copy it first.*contiguous"):
        POOL.fprop(x[:, :, ::2])
    with pytest.raises(TypeError, match=r"out is on the host and x is on a device.*Copy one"):
        POOL.fprop(x, out=torch.empty(2, 3, 4, 4))
    with pytest.raises(TypeError, match="rot is on a device"):
        MergeMatches(0, 4).fprop(
            library.upload(X[0, :, :, :6]), library.upload(np.eye(3)), library.upload(X[1, :, :, :6])
        )
    with pytest.raises(ValueError, match="lower overlaps upper"):
        Backtrack(2).fprop(library.window(x, 0, (2, 3, 4, 4)), x)
    with pytest.raises(pycudaops.Error, match=r"15,360,000,000,000 bytes wanted, [\d,]+ of") as caught:
        NearestUpsample(100_000).fprop(x)
    assert caught.errisinstance(type(caught.value.__cause__))
    assert compare(library.download(POOL.fprop(x)), POOL.fprop(X)) <= 1


def test_stride_of_a_unit_axis_does_not_count(cuda):
    cupy, expected = CuPy().cupy, POOL.fprop(X[:1, :1, :1, :4])
    odd = cupy.ndarray((1, 1, 1, 4), X.dtype, cupy.array(X).data, strides=(16, 16, -16, 4))
    assert compare(POOL.fprop(odd).get(), expected) <= 1
    odd = torch.tensor(X, device=cuda).as_strided((1, 1, 1, 4), (7, 5, 3, 1))
    assert compare(POOL.fprop(odd).cpu().numpy(), expected) <= 1


def test_the_wide_layer_of_these_tests_needs_scratch():
    assert plan_of(WIDE.op, (X.shape, X.dtype)).scratch_bytes > 0


@pytest.mark.parametrize("layer", [POOL, WIDE], ids=["plain", "scratch"])
def test_side_stream_is_ordered_both_ways_with_no_host_wait(layer, library):
    with library.side_stream():
        data, x = library.upload(X), library.upload(0 * X)
        for _ in range(2):  # The first round loads every kernel, and fills the pools.
            x[...] = 0
            library.stall()
            x[...] = data
            doubled = layer.fprop(x) * 2
            x[...] = 0
            busy = library.is_busy()
            assert compare(library.download(doubled), 2 * layer.fprop(X)) <= 1
            del doubled
        assert busy


def test_arrays_on_different_streams_are_ordered_with_both(cuda):
    cupy, torch_side = CuPy(), Torch()
    with cupy.side_stream(), torch_side.side_stream():
        x, out = cupy.upload(0 * X), torch_side.upload(0 * X)
        for stalled in (cupy, torch_side, cupy):
            stalled.stall()
            x += 1
            out.fill_(1)
            WIDE.fprop(x, out=out, beta=1.0)
            assert compare(torch_side.download(out), WIDE.fprop(x.get()) + 1) <= 1


def test_unknown_library_gives_a_gpuarray_that_follows_its_stream(cuda):
    cupy = CuPy()
    with cupy.side_stream():
        x = cupy.upload(0 * X)
        for level in (1, 2):
            cupy.stall()
            x.fill(level)
            y = WIDE.fprop(SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__))
            assert compare(Gpu.default().download(y), WIDE.fprop(np.full_like(X, level))) <= 1


def test_capture_in_a_graph(library):
    x, sort = library.upload(X), Argsort(3)

    def work():
        return sort.bprop(sort.fprop(WIDE.fprop(POOL.fprop(x)))[0])

    work()
    replay, result = library.capture(work)
    for scale in (2, -1):
        x[...] = library.upload(scale * X)
        replay()
        expected = sort.bprop(sort.fprop(library.download(WIDE.fprop(POOL.fprop(x))))[0])
        assert compare(library.download(result), expected, exact=True) == 0


@pytest.mark.parametrize("recorder", [Torch, CuPy])
def test_a_graph_keeps_its_scratch_whoever_captures_it(library, recorder):
    cupy, data = CuPy().cupy, np.random.default_rng(0).random((1, 1_000_000), np.float32)
    sort, x, stream = Argsort(), library.upload(data), torch.cuda.Stream()
    with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream) as same_stream:
        outs = sort.fprop(x)
        torch.cuda.synchronize()
        if recorder is Torch:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                sort.fprop(x, out=outs)
        else:
            same_stream.begin_capture()
            sort.fprop(x, out=outs)
            graph = same_stream.end_capture()
        others = [library.upload(np.full(size, 7, np.float32)) for size in (10**6, 2 * 10**6, 4 * 10**6) * 4]
        outs[0][...] = 0
        graph.replay() if recorder is Torch else graph.launch()
        assert all((library.download(other) == 7).all() for other in others)
        np.testing.assert_array_equal(library.download(outs[0]), np.sort(data))


@pytest.mark.parametrize("wrap", [torch.from_dlpack, lambda y: torch.as_tensor(y, device="cuda")])
def test_a_dropped_result_is_not_written_under_its_reader(cuda, gpu, wrap):
    copy, (ones, twos) = NearestUpsample(1), (gpu.upload(np.full((1, 1, 512, 512), n, np.float32)) for n in (1, 2))
    for _ in range(10):
        copy.fprop(twos)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = wrap(copy.fprop(ones))
        tensor * 1  # The first use of PyTorch's kernel and memory would wait for the device.
        torch.cuda.synchronize()
        Torch().stall()
        read = tensor * 1
    del tensor
    for _ in range(10):
        copy.fprop(twos)
    torch.cuda.synchronize()
    assert (read == 1).all()


def test_a_clip_is_advanced_under_different_streams(library):
    frames = [np.roll(np.random.default_rng(0).random((64, 96), np.float32), n, axis=1) for n in (0, 2, 5)]
    flow, frames = Flow(quality="fast"), list(map(library.upload, frames))
    expected = [library.download(motion.forward) for motion in flow.over(frames)]
    motions, other = flow.over(frames), library.side_stream()
    with other:  # A stream's first allocations would wait for the device.
        list(flow.over(frames[::-1]))
    with library.side_stream():
        list(flow.over(frames[::-1]))
        library.stall()
        next(motions)
    with other:
        np.testing.assert_array_equal(library.download(next(motions).forward), expected[1])


def test_running_out_raises_an_error_of_both_libraries_that_pickles(library):
    with pytest.raises(Error, match=r"^CUDA out of memory\.") as caught:
        NearestUpsample(2**14).fprop(library.upload(X))
    twin = pickle.loads(pickle.dumps(caught.value))
    assert (type(twin), str(twin)) == (type(caught.value), str(caught.value))


@pytest.mark.slow
def test_that_error_opens_in_another_process(python, tmp_path):
    (path := tmp_path / "error").write_bytes(pickle.dumps(restore_shortage(torch.OutOfMemoryError, "CUDA out of")))
    program = f"""
import pickle, pycudaops, torch
error = pickle.load(open({str(path)!r}, "rb"))
assert isinstance(error, torch.OutOfMemoryError) and isinstance(error, pycudaops.Error) and str(error) == "CUDA out of"
"""
    assert python("-c", program).returncode == 0


def test_scratch_is_the_librarys(library):
    gpu = Gpu.of(Context.primary(0))
    gpu.release_memory()
    WIDE.fprop(library.upload(X))
    assert gpu._scratch.kept_bytes() == 0


def test_threads_on_their_own_streams(library):
    def work(scale):
        with library.side_stream():
            x = library.upload(scale * X)
            results = [WIDE.fprop(x) for _ in range(50)]
            return max(compare(library.download(y), WIDE.fprop(scale * X)) for y in results[::7])

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(work, range(8))) <= 1


def test_gpuarrays_mix_with_the_primary_contexts_arrays(library):
    with KernelRegistry():
        out = Gpu.default().upload(X)
    WIDE.fprop(library.upload(X), out=out)
    assert compare(Gpu.default().download(out), WIDE.fprop(X)) <= 1


def descriptors():
    features = np.random.default_rng(0).standard_normal((24, 28, 32), np.float32)
    features /= np.linalg.norm(features, axis=2, keepdims=True)
    return features[2::4, 2::4].copy(), features


def test_matcher_takes_descriptors_on_a_busy_side_stream(library):
    matcher, given = Matcher(), descriptors()
    expected = matcher.match_descriptors(*given)
    with library.side_stream():
        arrays, data = ([library.upload(scale * d) for d in given] for scale in (0, 1))
        library.stall()
        for array, values in zip(arrays, data, strict=True):
            array[...] = values
        np.testing.assert_array_equal(matcher.match_descriptors(*arrays), expected)


def test_matcher_takes_cpu_tensors():
    matcher, given = Matcher(device="cpu"), descriptors()
    expected = matcher.match_descriptors(*given)
    assert len(expected) > 20
    np.testing.assert_array_equal(matcher.match_descriptors(*map(torch.tensor, given)), expected)


PRELUDE = """
import numpy as np, pytest
from pycudaops import GaussianPool, KernelRegistry
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.gpu import Gpu
X, pool = np.random.rand(2, 3, 8, 8).astype("f"), GaussianPool(131, 1, 65)
def check(y): np.testing.assert_allclose(y, pool.fprop(X), atol=1e-5)
def ours():
    with KernelRegistry(): check(Gpu.default().download(pool.fprop(Gpu.default().upload(X))))
def theirs():
    import torch
    x = torch.tensor(X, device="cuda")
    before = libcuda.context_id()
    y = pool.fprop(x)
    assert libcuda.context_id() == before
    check((y + 0).cpu())
    return x
"""
PROGRAMS = {
    "before": "theirs(); ours(); theirs()",
    "after": "ours(); kept = theirs(); ours()",
    "cupy before": "import cupy; check(pool.fprop(x := cupy.array(X)).get()); ours(); check(pool.fprop(x).get())",
    "cupy after": "ours(); import cupy; check(pool.fprop(cupy.array(X)).get()); ours()",
    "autoinit": "import pycuda.autoinit; kept = theirs(); ours()",
    "two contexts": """
x = theirs()
import pycuda.driver
context = pycuda.driver.Device(0).make_context()
out = Gpu.default().upload(X)
with pytest.raises(ValueError, match="must all be in one. Copy them"): pool.fprop(x, out=out)
context.pop(); context.detach(); theirs()
""",
    "expandable": "import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'; theirs()",
    "async": "import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'backend:cudaMallocAsync'; theirs()",
    "async capture": """
import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'backend:cudaMallocAsync'
import torch
wide, x = GaussianPool(131, 1, 65), torch.tensor(X, device="cuda")
y = torch.zeros_like(expected := wide.fprop(x))
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): wide.fprop(x, out=y)
graph.replay(); assert torch.equal(y, expected)
""",
    "cupy per-thread": """
import os; os.environ["CUPY_CUDA_PER_THREAD_DEFAULT_STREAM"] = "1"
import cupy; check(pool.fprop(cupy.array(X)).get())
""",
    "cupy capture beside 600 streams": """
import cupy
x = cupy.array(X); out, spare = pool.fprop(x), pool.fprop(x)
def others():
    for stream in [cupy.cuda.Stream(non_blocking=True) for _ in range(600)]:
        with stream: small.fprop(x, out=spare)
small = GaussianPool(3, 1, 1); small.fprop(x, out=spare)
with cupy.cuda.Stream(non_blocking=True) as stream:
    small.fprop(x, out=out); stream.synchronize()
    stream.begin_capture(); small.fprop(x, out=out); others(); small.fprop(x, out=out); graph = stream.end_capture()
    out.fill(0); graph.launch()
    np.testing.assert_allclose(out.get(), small.fprop(X), atol=1e-5)
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_process(name, cuda, python):
    if name.startswith("cupy"):
        pytest.importorskip("cupy")
    process = python("-c", PRELUDE + PROGRAMS[name])
    assert (process.returncode, process.stderr) == (0, "")
