"""An ordinary kernel runs under emulation unchanged, or is refused by name. A GPU checks what is expected here."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from pycudaops import Error
from pycudaops.extend import Op
from pycudaops.testing.emulator import Emulator

X = np.arange(64, dtype=np.float32) + 0.5
LANES = np.arange(64)


@dataclass(frozen=True)
class OneBlock(Op):
    kernel: str
    path: Path = Path("ordinary.cu")

    infer = reference = lambda self, x: x

    def plan(self, p, x, out):
        p.launch(p.source(self.path), self.kernel, grid=1, block=64, shared_bytes=256, x=x, out=out)


EXPECTED = {
    "sum_by_shuffles": X.sum(),
    "shuffle_in_groups": np.where(LANES % 32 < 16, X[LANES // 8 * 8 + 1] + X[LANES ^ 1], X),
    "mirror": X[::-1],
    "atomics": X.sum() - 64,
    "votes": 1 + 4 * 10 + 1000 * (LANES >= 32),
    "arithmetic": X**-0.5 + X + np.exp(-X) + X.clip(0, 1) + X.clip(0, 2),
}


@pytest.mark.parametrize("kernel", EXPECTED)
def test_ordinary_kernels(device, kernel):
    for where in (device, Emulator(reverse=True)):
        np.testing.assert_allclose(where.download(OneBlock(kernel)(where.upload(X))), EXPECTED[kernel], rtol=1e-6)


def emulate(tmp_path, body):
    (path := tmp_path / "own.cu").write_text(f'extern "C" __global__ void own(const float* x, float* out) {{ {body} }}')
    return Emulator().download(OneBlock("own", path)(Emulator().upload(X)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("*out = __activemask();", "uses __activemask, which host emulation lacks"),
        ('asm volatile("membar.gl;");', r"has inline PTX \(membar.gl;\)"),
        ("if (threadIdx.x % 2) __syncwarp(); else __syncthreads();", "skipped a vote or a shuffle"),
        ("if (threadIdx.x < 32) __syncthreads();\nelse __syncthreads();", "different barriers"),
        ("extern __shared__ float room[]; room[64] = 0;", "a write past the end of shared memory"),
        ("assert(x[0] < 0);", "a failed assertion"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, body, message):
    with pytest.raises(Error, match=message):
        emulate(tmp_path, body)


def test_static_shared_memory_starts_poisoned(tmp_path):
    assert np.isnan(emulate(tmp_path, "__shared__ float unset[64]; out[threadIdx.x] = unset[threadIdx.x];")).all()
