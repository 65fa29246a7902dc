"""Short runs of the scripts that look for faults. On a GPU, run them at their full length too."""

from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "scripts"


def test_fuzz(python, gpu_name):
    process = python(SCRIPTS / "fuzz.py", 16, *([] if gpu_name else ["--emulate"]))
    assert (process.returncode, process.stdout[:14]) == (0, "0 of 16 failed"), process.stdout + process.stderr


def test_soak_over_the_stub_driver(python, stub_driver):
    """No kernel runs, and each thread makes too few calls to check one. The stub's "device" stays out of the heap."""
    process = python(SCRIPTS / "soak.py", 1960, LD_LIBRARY_PATH=stub_driver, MALLOC_MMAP_THRESHOLD_=8192)
    assert (process.returncode, "1960 calls" in process.stdout) == (0, True), process.stdout + process.stderr
