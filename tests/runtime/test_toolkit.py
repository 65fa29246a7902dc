import importlib
import os
import subprocess
import sys

import pytest

from pycudaops import Error
from pycudaops.runtime.compile import choice, toolkit
from pycudaops.runtime.compile.nvcc import Nvcc
from pycudaops.runtime.compile.nvrtc import Nvrtc
from pycudaops.runtime.cuda import cards, driver, libcuda
from pycudaops.runtime.setup import install

REAL_ENVIRONMENT = dict(os.environ)


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine whose only places for a toolkit are empty folders."""
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(toolkit, "SYSTEM_ROOT", tmp_path / "system")
    monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
    monkeypatch.setattr("sys.prefix", str(tmp_path / "conda"))
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setattr(libcuda, "driver_version", lambda: (13, 0))
    monkeypatch.setattr(libcuda, "first_architecture", lambda: 90)
    monkeypatch.setattr(driver, "import_pycuda", lambda: None)
    monkeypatch.setenv(choice.VARIABLE, "nvcc")
    return tmp_path


def put(path, script=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def put_nvcc(root, version):
    known = (75, 80, 90, 100) if version >= "13" else (60, 70, 75, 80, 90)
    return put(root / "bin/nvcc", f"echo V{version}.1 {' '.join(f'compute_{number}' for number in known)}")


@pytest.mark.parametrize("root", ["path", "home", "conda", "system", "system-12.4", "site/nvidia/cu13"])
def test_nvcc_is_found(bare, root):
    nvcc = put_nvcc(bare / root, "13.0")
    assert toolkit.every_nvcc() == [nvcc]


@pytest.mark.parametrize(
    ("first", "second", "supported", "architecture", "chosen"),
    [
        ("13.0", "12.4", (13, 0), 90, "13.0"),
        ("11.8", "13.0", (13, 0), 90, "13.0"),
        ("13.0", "12.9", (12, 2), 90, "12.9"),
        ("13.0", "12.9", (13, 0), 70, "12.9"),
        ("12.4", "13.0", (13, 0), 100, "13.0"),
        ("12.9", "12.0", (12, 4), 120, "12.0"),  # The driver could not finish the newer one's PTX.
    ],
)
def test_the_nvcc_that_suits_is_chosen(bare, monkeypatch, first, second, supported, architecture, chosen):
    monkeypatch.setattr(libcuda, "driver_version", lambda: supported)
    put_nvcc(bare / "path", first), put_nvcc(bare / "system", second), put(bare / "path/bin/g++")
    assert choice.target_for(architecture).compiler.version() == f"{chosen}.1"


@pytest.mark.parametrize(
    ("version", "supported", "architecture", "message"),
    [
        (None, (13, 0), 90, "nvcc was not found. Run `pycudaops setup-gpu`"),
        ("11.8", (13, 0), 90, "older than 12.0. Run `pycudaops setup-gpu`"),
        ("13.0", (12, 4), 90, "too new for the driver, which supports CUDA 12.4.*conda create.*cuda-nvcc=12.9"),
        ("13.0", (13, 0), 70, "does not compile for this card, which is sm_70.*conda create"),
        ("13.0", (13, 0), 90, "apt install g"),
    ],
)
def test_the_error_says_what_to_get(bare, monkeypatch, version, supported, architecture, message):
    monkeypatch.setattr(libcuda, "driver_version", lambda: supported)
    if version:
        put_nvcc(bare / "path", version)
    with pytest.raises(Error, match=message):
        choice.choose(architecture)


def put_nvrtc(root, version, headers="include"):
    """A library that only answers the questions by which one is chosen."""
    known, (major, minor) = "75, 80, 90, 100" if version >= "13" else "60, 70, 75, 80, 90", version.split(".")
    code = f"""
    const int known[] = {{{known}}};
    int nvrtcVersion(int* major, int* minor) {{ *major = {major}, *minor = {minor}; return 0; }}
    int nvrtcGetNumSupportedArchs(int* count) {{ *count = sizeof known / 4; return 0; }}
    int nvrtcGetSupportedArchs(int* all) {{ __builtin_memcpy(all, known, sizeof known); return 0; }}
    """
    library = put(root / f"lib/libnvrtc.so.{major}")
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=code, text=True, check=True, env=REAL_ENVIRONMENT)
    if headers:
        put(root / headers / "cuda_fp16.h")
    return library


@pytest.fixture
def without_pycuda(bare, monkeypatch):
    monkeypatch.delenv(choice.VARIABLE)
    monkeypatch.setitem(sys.modules, "pycuda", None)
    return bare


@pytest.mark.parametrize(
    ("root", "headers"),
    [
        *((root, "include") for root in ("path", "home", "conda", "system", "site/nvidia/cu13")),
        ("site/nvidia/cuda_nvrtc", "../cuda_runtime/include"),
    ],
)
def test_without_pycuda_nvrtc_is_found_with_its_headers(without_pycuda, root, headers):
    library, _ = put_nvrtc(without_pycuda / root, "13.0", headers), put_nvcc(without_pycuda / "path", "13.0")
    assert choice.choose(90) == ((Nvrtc(library), 90, False), "PyCUDA is not installed")


@pytest.mark.parametrize(
    ("version", "headers", "supported", "architecture", "message"),
    [
        (None, None, (13, 0), 90, "NVRTC was not found. Run `pip install .pycudaops.cuda13"),
        (None, None, (12, 4), 90, "NVRTC was not found.*cuda12"),
        ("13.0", None, (13, 0), 90, "has no cuda_fp16.h beside it.*cuda13"),
        ("11.8", "include", (13, 0), 90, "NVRTC was not found.*cuda13"),
        ("13.0", "include", (12, 4), 90, "too new for the driver, which supports CUDA 12.4.*cuda12"),
        ("13.0", "include", (13, 0), 70, "does not compile for this card, which is sm_70.*cuda12"),
    ],
)
def test_one_line_names_the_extra(without_pycuda, monkeypatch, version, headers, supported, architecture, message):
    monkeypatch.setattr(libcuda, "driver_version", lambda: supported)
    if version:
        put_nvrtc(without_pycuda / "site/nvidia/cu13", version, headers)
    with pytest.raises(Error, match=message) as caught:
        choice.choose(architecture)
    assert "\n" not in str(caught.value)

    # Installing that extra mends it.
    if "cuda12" in message:
        library = put_nvrtc(without_pycuda / "site/nvidia/cuda_nvrtc", "12.9", "../cuda_runtime/include")
        importlib.invalidate_caches()
        assert choice.target_for(architecture) == (Nvrtc(library), architecture, False)


def test_nvcc_comes_first_unless_it_cannot_work_or_is_not_wanted(bare, monkeypatch):
    def chosen():
        target, reason = choice.choose(90)
        return target.compiler.name, reason

    put_nvcc(bare / "path", "13.0"), put_nvrtc(bare / "system", "13.0"), put(bare / "site/pycuda/__init__.py")
    monkeypatch.delenv(choice.VARIABLE)
    assert chosen() == ("NVRTC", "the host compiler, g++, was not found. Install it with `apt install g++`")
    put(bare / "path/bin/g++")
    assert chosen() == ("nvcc", "PyCUDA and nvcc are installed")
    monkeypatch.setenv(choice.VARIABLE, "NVRTC")
    assert chosen() == ("NVRTC", "PYCUDAOPS_COMPILER asks for it")
    monkeypatch.setenv(choice.VARIABLE, "clang")
    with pytest.raises(ValueError, match="PYCUDAOPS_COMPILER is 'clang', but must be nvcc, nvrtc or auto"):
        chosen()


def test_a_conda_environment_has_its_own_compiler_and_headers(bare):
    with pytest.raises(Error, match="headers were not found"):
        toolkit.find_headers()
    put_nvcc(bare / "conda", "12.9")
    host = put(bare / "conda/bin/x86_64-conda-linux-gnu-g++")
    header = put(bare / "conda/targets/x86_64-linux/include/crt/host_defines.h")
    assert (toolkit.find_host_compiler(), toolkit.find_headers()) == (host, header.parents[1])


@pytest.mark.parametrize(("version", "name", "architecture"), [("13.0", "V100", 75), ("12.9", "V100", 70)])
def test_an_imitated_card_gets_the_nearest_ptx(bare, monkeypatch, version, name, architecture):
    nvcc, _ = put_nvcc(bare / "path", version), put(bare / "path/bin/g++")
    monkeypatch.setattr(cards, "imitated", cards.OLDER_CARDS[name])
    assert choice.target_for(cards.imitated.architecture) == (Nvcc(nvcc), architecture, True)


def test_setup_names_everything_missing_before_it_installs(bare, monkeypatch):
    monkeypatch.setattr(libcuda, "driver_version", lambda: (12, 4))
    monkeypatch.setattr(install.sysconfig, "get_path", lambda name: str(bare))
    with pytest.raises(Error, match=r"(?s)needs CUDA 12.*conda create.*g\+\+.*Python's headers"):
        install.install_pycuda(report=pytest.fail)


def test_setup_builds_against_a_toolkit_that_suits(bare, monkeypatch):
    monkeypatch.setattr(libcuda, "driver_version", lambda: (12, 4))
    monkeypatch.setattr(install, "_check_python_headers", lambda: None)
    put_nvcc(bare / "path", "13.0"), put_nvcc(bare / "system", "12.2"), put(bare / "path/bin/g++")
    put(bare / "path/include/cudaProfiler.h"), put(bare / "system/include/cudaProfiler.h")
    commands = []
    monkeypatch.setattr(install, "_run", lambda *command, **environment: commands.append((command, environment)))
    install.install_pycuda(report=lambda _: None)
    _, (command, environment) = commands
    assert "pycuda==2026.1" in command
    assert environment["PATH"].startswith(f"{bare}/system/bin:")
