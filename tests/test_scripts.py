"""Short runs of the scripts that look for faults. On a GPU, run them at their full length too."""

from pathlib import Path

import pytest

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
