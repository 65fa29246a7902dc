"""The tests can fail: each fault planted in a copy of the kernels is caught."""

import shutil

import numpy as np
import pytest

from pycudaops import GaussianPool, NearestUpsample
from pycudaops.core import source
from pycudaops.core.bounded import BoundedCache
from pycudaops.extend import planner
from pycudaops.testing.cases.images import both_passes
from pycudaops.testing.checks.attempts import run_case
from pycudaops.testing.checks.compare import Mismatch, compare
from pycudaops.testing.emulator import KernelFault


def tiled():
    return both_passes(GaussianPool(5, 1, 2), (1, 2, 40, 113))[0]


def upsample():
    return both_passes(NearestUpsample(), (2, 3, 7, 40))[0]


@pytest.fixture
def plant(monkeypatch, tmp_path):
    def edit(name, old, new):
        folder = shutil.copytree(source.KERNEL_FOLDER, tmp_path / "cuda")
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new))
        monkeypatch.setattr(source, "KERNEL_FOLDER", folder)
        monkeypatch.setattr(planner, "_sources", BoundedCache(limit=64))  # It remembers where it found each file.

    return edit


@pytest.mark.parametrize(
    ("case", "edit", "error", "message"),
    [
        (
            upsample,
            ("pooling/nearest_upsample.cu", "at[i / REPEAT]", "at[i % REPEAT]"),
            Mismatch,
            r"element \(0, 0, 0, 1\)",
        ),
        (tiled, ("pooling/gaussian_pool.cu", "__syncthreads();", ""), Mismatch, "is nan"),
        (
            tiled,
            ("pooling/gaussian_pool.cu", "__syncthreads();", "if (threadIdx.x) __syncthreads();"),
            (KernelFault, Mismatch),
            "barrier|is nan",
        ),
        (
            upsample,
            ("pooling/nearest_upsample.cu", "length + source)", "length + source + 1)"),
            KernelFault,
            "misaligned",
        ),
        (
            upsample,
            ("pooling/nearest_upsample.cu", "copy < kCopies", "copy < kCopies + (origin < 32)"),
            KernelFault,
            "a write outside shared memory and the call's arrays",
        ),
    ],
    ids=["wrong index", "missing barrier", "skipped barrier", "misaligned load", "write past the end"],
)
def test_fault_is_caught(plant, case, edit, error, message):
    assert run_case(case(), emulate=True) <= 1
    plant(*edit)
    with pytest.raises(error, match=message):
        run_case(case(), emulate=True)


@pytest.mark.parametrize(
    ("actual", "expected"), [(np.nan, 1), (1, np.nan), (np.inf, -np.inf), (1, np.inf), (1.0001, 1)]
)
def test_comparison_lets_nothing_through(actual, expected):
    with pytest.raises(Mismatch, match=r"element \(1,\)"):
        compare(np.array([0, actual], np.float32), np.array([0, expected], np.float32))
