import importlib.util
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import hypothesis
import numpy as np
import pytest

from pycudaops import Error, KernelRegistry
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.attempts import locate
from pycudaops.testing.emulator import Emulator
from tests.processes import ROOT, environment, started, wait_for

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the card from the others.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gpu_name():
    try:
        return locate(emulate=False)
    except Error:
        return None


@pytest.fixture
def gpu(gpu_name):
    """The real GPU, with a context current."""
    if gpu_name is None:
        pytest.skip("no GPU")
    with KernelRegistry():
        yield Gpu.default()


@pytest.fixture
def device(request, gpu_name):
    """Where kernels run: the GPU if there is one, else the emulator."""
    return request.getfixturevalue("gpu") if gpu_name else Emulator()


@pytest.fixture
def cuda(gpu_name):
    """PyTorch's name for the real GPU. No context of PyCUDA's is current."""
    import torch

    if gpu_name is None or not torch.cuda.is_available():
        pytest.skip("no GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("cuda")


class Host:
    upload = download = staticmethod(np.array)


@pytest.fixture(params=["numpy", "kernels"])
def side(request):
    """Runs a test on the NumPy definition, and again on the kernels."""
    return Host if request.param == "numpy" else request.getfixturevalue("device")


@pytest.fixture(scope="session")
def stub_driver(tmp_path_factory):
    """The folder of a `libcuda.so.1` that has tests/stub/libcuda.c, and a no-op for all else that PyCUDA links."""
    package = importlib.util.find_spec("pycuda")
    assert package, "these tests need PyCUDA: `make test` installs it"
    extension = next(Path(package.origin).parent.glob("_driver*.so"))
    symbols = subprocess.run(["nm", "-Du", extension], capture_output=True, text=True, check=True).stdout.split()
    folder = tmp_path_factory.mktemp("stub")
    no_ops = [f"__attribute__((weak)) int {name}() {{ return 0; }}" for name in symbols if name.startswith("cu")]
    (folder / "no_ops.c").write_text("\n".join(no_ops))
    sources = [ROOT / "tests/stub/libcuda.c", folder / "no_ops.c"]
    subprocess.run(["gcc", "-shared", "-fPIC", *sources, "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture(scope="session")
def python():
    """Runs Python in a new process that imports this checkout. A variable set to None is removed."""

    def run(*arguments, cwd=None, **variables):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=600
        )

    return run


@pytest.fixture
def cluster(tmp_path_factory):
    """A scheduler and two workers, on loopback and in a folder of their own: its address, and the three processes."""
    distributed, folder = pytest.importorskip("distributed"), tmp_path_factory.mktemp("cluster")
    shared = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    shared += ["--scheduler-file", str(card := folder / "scheduler.json")]
    with ExitStack() as stack:
        scheduler = stack.enter_context(started("dask", "scheduler", "--port", "0", *shared, cwd=folder))
        worker = ("dask", "worker", "--no-nanny", "--nthreads", "2", *shared)
        workers = [stack.enter_context(started(*worker, cwd=folder)) for _ in "ab"]
        wait_for(lambda: card.exists() and card.read_text().endswith("}"))
        address = json.loads(card.read_text())["address"]
        with distributed.Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, scheduler, *workers
