"""Short runs of the scripts. On a GPU, run the soak test at its full length too."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pycudaops.testing.cases.scenes import moved_pair

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.mark.slow
def test_soak_checks_results(python):
    """It is emulated even on a GPU, whose free memory the other tests change."""
    process = python(SCRIPTS / "soak.py", 400, "--check-every", 1, "--emulate")
    assert (process.returncode, "400 calls, 400 checked" in process.stdout) == (0, True), (
        process.stdout + process.stderr
    )


@pytest.mark.slow
def test_soak_over_the_stub_driver_leaks_nothing(python, stub_driver):
    """No kernel runs there. The stub's "device" stays out of the heap."""
    variables = {"LD_LIBRARY_PATH": stub_driver, "MALLOC_MMAP_THRESHOLD_": 8192}
    process = python(SCRIPTS / "soak.py", 4000, "--check-every", 0, **variables)
    assert (process.returncode, "4000 calls" in process.stdout) == (0, True), process.stdout + process.stderr


@pytest.mark.slow
def test_scoring_the_flow(python, tmp_path):
    for name, image in zip("ab", moved_pair(88, 64, (6, 4)), strict=True):
        Image.fromarray(image).save(tmp_path / f"{name}.ppm")
    truth = np.full((64, 88, 3), (32768 + 6 * 64, 32768 + 2 * 64, 1), np.uint16)
    (tmp_path / "truth.png").write_bytes(pytest.importorskip("imagecodecs").png_encode(truth))
    process = python(SCRIPTS / "score_flow.py", tmp_path, "--device", "cpu")
    assert process.returncode == 0, process.stderr
    assert list(map(float, process.stdout.splitlines()[2].split("|")[2:5])) == pytest.approx([2, 0, 1], abs=0.1)
