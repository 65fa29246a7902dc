"""Real PyCUDA in processes of its own, over the stub driver and, where there is one, the real driver."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pycudaops import KernelRegistry
from pycudaops.runtime.compile import toolkit

SCENARIOS = [Path(__file__).with_name(name) for name in ("scenarios.py", "memory_scenarios.py")]


def file_of(name):
    return next((path for path in SCENARIOS if f"def {name}(" in path.read_text()), SCENARIOS[0])


@pytest.fixture
def on_stub(python, stub_driver, tmp_path):
    return lambda name, **variables: python(file_of(name), name, cwd=tmp_path, LD_LIBRARY_PATH=stub_driver, **variables)


@pytest.fixture(params=["stub", "real"])
def on_driver(request, python, on_stub, gpu_name, tmp_path):
    if request.param == "real" and gpu_name is None:
        pytest.skip("no GPU")
    return (
        on_stub if request.param == "stub" else lambda name, **extra: python(file_of(name), name, cwd=tmp_path, **extra)
    )


@pytest.fixture
def counted(tmp_path):
    """Variables for an empty cache and an nvcc that logs its runs, and a function that returns new ones."""
    log, nvcc = tmp_path / "nvcc.log", tmp_path / "toolkit/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f'#!/bin/sh\necho "$1" >> "{log}"\nexec "{toolkit.every_nvcc()[0]}" "$@"\n')
    nvcc.chmod(0o755)

    def runs():
        lines = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines

    return {"CUDA_HOME": nvcc.parents[1], "PYCUDAOPS_CACHE_DIR": tmp_path / "cache"}, runs


def assert_clean(process):
    assert (process.returncode, process.stdout + process.stderr) == (0, ""), process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "nesting",
        "arrays_outlive_the_with",
        "autoinit",
        "another_library_replaces_the_current_context",
        "primary_context_first_seen_in_a_thread",
        "context_destroyed_and_made_again",
        "arrays_of_a_context_that_is_not_current",
        "worker_makes_the_first_call",
        "result_outlives_our_modules",
        "fork",
        "out_of_memory",
        "views",
        "scratch_is_reused_and_released",
        "dropped_plans_need_no_collector",
        "results_come_from_a_pool",
        "the_pool_gives_way",
        "an_input_lends_its_allocator",
        "results_are_dropped_anywhere",
        "results_are_dropped_in_a_cycle",
        "interrupts",
        "auto_takes_the_cpu_after_a_fork",
        "neon_tensors",
        "exported_arrays",
        "own_kernel",
        "pointers_have_types",
        "a_source_asks_for_its_cards_own_instructions",
        "a_kernel_faults",
        "nothing_blocks_with_the_gil",
        "an_upload_has_read_its_source_when_it_returns",
        "a_download_waits_for_earlier_work_only",
        "a_result_is_what_pycuda_would_make",
        "an_empty_result_exports_no_address",
        "kernel_from_a_string",
        "edited_files",
        "hostile_options",
    ],
)
def test_scenario(on_driver, name):
    assert_clean(on_driver(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "own_kernel",
        "pointers_have_types",
        "a_source_asks_for_its_cards_own_instructions",
        "kernel_from_a_string",
        "edited_files",
    ],
)
def test_scenario_under_nvrtc(on_driver, name):
    assert_clean(on_driver(name, PYCUDAOPS_COMPILER="nvrtc", PATH="/absent"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "two_devices",
        "foreign_streams",
        "memory_that_no_context_owns",
        "host_arrays_go_to_the_threads_device",
        "memory_goes_with_its_last_user",
        "a_graph_owns_its_scratch",
        "kept_arrays_are_ordered_with_the_next_call",
    ],
)
def test_scenario_that_needs_the_stub(on_stub, name):
    assert_clean(on_stub(name))


@pytest.mark.slow
def test_the_pool_has_a_limit_and_can_be_turned_off(on_stub):
    for megabytes in (0, 3):
        assert_clean(on_stub("idle_memory_is_limited", PYCUDAOPS_POOL_MB=megabytes))
    assert "PYCUDAOPS_POOL_MB is '1 GB'" in on_stub("pool_once", PYCUDAOPS_POOL_MB="1 GB").stderr


def test_uncaught_exception_exits_normally(on_driver):
    process = on_driver("uncaught_exception")
    assert process.returncode == 1
    assert process.stderr.endswith("KeyError: 'on purpose'\n")


@pytest.mark.slow
def test_threads_compile_once_and_a_cache_hit_runs_no_compiler(on_driver, counted):
    variables, runs = counted
    assert_clean(on_driver("threads_share_a_layer", **variables))
    assert runs().count("--cubin") == 1
    assert_clean(on_driver("pool_once", **variables))
    assert runs() == []


@pytest.mark.slow
def test_processes_share_an_empty_cache_and_mend_a_damaged_one(on_driver, counted):
    variables, runs = counted
    with ThreadPoolExecutor(8) as pool:
        for process in pool.map(lambda _: on_driver("pool_once", **variables), range(8)):
            assert_clean(process)
    (entry,) = variables["PYCUDAOPS_CACHE_DIR"].iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:100], whole[:-1] + bytes([whole[-1] ^ 1])):
        entry.write_bytes(damaged)
        runs()
        assert_clean(on_driver("pool_once", **variables))
        assert runs().count("--cubin") == 1
        assert len(entry.read_bytes()) == len(whole)


@pytest.mark.slow
def test_cache_that_cannot_be_written(on_driver, tmp_path):
    (tmp_path / "file").touch()
    assert_clean(on_driver("pool_once", PYCUDAOPS_CACHE_DIR=tmp_path / "file/cache"))


@pytest.mark.slow
def test_card_newer_than_nvcc_gets_ptx(on_stub, counted):
    variables, runs = counted
    for expected in (1, 0):
        assert_clean(on_stub("pool_once", STUB_ARCHITECTURE=990, STUB_VERSION=13090, **variables))
        assert runs().count("--ptx") == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STUB_ARCHITECTURE": 61}, "sm_61, but the least is a V100"),
        ({"STUB_DEVICES": 0}, "the driver offers no GPU"),
        ({"STUB_VERSION": 11080}, "driver is too old"),
        ({"PATH": "/absent", "PYCUDAOPS_COMPILER": "nvcc"}, "g++, was not found"),
    ],
)
def test_unusable_machine_is_explained(on_stub, tmp_path, variables, message):
    process = on_stub("pool_once", PYCUDAOPS_CACHE_DIR=tmp_path, **variables)
    assert process.returncode == 1
    assert "UnavailableError" in process.stderr.splitlines()[-1]
    assert message in process.stderr.splitlines()[-1]


def test_importing_and_numpy_arrays_never_touch_cuda(python, stub_driver):
    program = """
import ctypes, sys, numpy, pycudaops, pycudaops.cli, pycudaops.interop, pycudaops.legacy
pycudaops.KernelRegistry()
pycudaops.GaussianPool(2).fprop(numpy.ones((1, 1, 4, 4)))
assert not {"pycuda", "torch", "cupy", "neon"} & set(sys.modules)
assert not ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "stub_initialised").value
"""
    assert_clean(python("-c", program, LD_LIBRARY_PATH=stub_driver))


@pytest.mark.slow
def test_a_c_library_that_declares_rsqrt(on_stub, tmp_path):
    """glibc does from 2.42, for GNU sources."""
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits/mathcalls.h").write_text(
        "#include_next <bits/mathcalls.h>\n#ifdef __USE_GNU\nextern double rsqrt(double) noexcept(true);\n#endif\n"
    )
    assert_clean(on_stub("pool_once", CPATH=tmp_path, PYCUDAOPS_CACHE_DIR=tmp_path / "cache"))


@pytest.mark.slow
def test_the_numpy_path_works_without_what_windows_lacks(python, tmp_path):
    program = """
import os, sys, click, numpy, platformdirs, psutil, scipy.ndimage, concurrent.futures.thread, PIL.Image
del os.register_at_fork, os.fchown, os.fchmod, os.sched_getaffinity
sys.platform, sys.modules["fcntl"], sys.modules["resource"] = "win32", None, None
import pycudaops.cli, pycudaops.flow, pycudaops.matching
frame = numpy.random.default_rng(0).integers(256, size=(64, 64), dtype="uint8")
pycudaops.flow.write_flow("still.flo", pycudaops.flow.Flow(device="cpu").estimate(frame, frame).forward)
assert abs(pycudaops.flow.read_flow("still.flo")).max() < 0.1
"""
    assert_clean(python("-c", program, cwd=tmp_path))


def test_missing_pycuda_names_the_remedy(python, stub_driver):
    program = "import sys, pycudaops; sys.modules['pycuda'] = None; pycudaops.KernelRegistry().__enter__()"
    assert "Run `pycudaops setup-gpu`" in python("-c", program, LD_LIBRARY_PATH=stub_driver).stderr


@pytest.mark.parametrize(("device", "error"), [(-1, ValueError), ("0", TypeError), (True, TypeError)])
def test_bad_device(device, error):
    with pytest.raises(error, match="KernelRegistry: device"):
        KernelRegistry(device)
