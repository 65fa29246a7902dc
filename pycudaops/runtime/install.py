"""Builds PyCUDA into the current environment, with NVIDIA's wheels in place of a CUDA toolkit."""

import importlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

from pycudaops.core.errors import Error, UnavailableError
from pycudaops.runtime import libcuda, toolkit

_TOOLKIT = "cuda-toolkit[nvcc,cccl,profiler]==13.0.*"  # nvidia-cuda-nvcc alone pulls an nvvm that cannot compile.
_PYCUDA = "pycuda==2026.1"


def _check_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise UnavailableError("Python's headers were not found. Install them with `apt install python3-dev`")


def _check_driver() -> None:
    major, minor = libcuda.driver_version()
    if major < 13:
        raise UnavailableError(
            f"the NVIDIA driver supports CUDA {major}.{minor}, and this set-up needs driver 580 or later. "
            "Update it, or install conda-forge's `pycuda` and `cuda-nvcc=12.9`"
        )


def _check_prerequisites() -> None:
    missing = []
    for check in (_check_driver, toolkit.find_host_compiler, _check_python_headers):
        try:
            check()
        except UnavailableError as error:
            missing.append(str(error))
    if missing:
        raise UnavailableError("\n".join(missing))


def _run(*command: str | Path, **environment: str) -> None:
    if status := subprocess.run(command, env=os.environ | environment).returncode:
        raise Error(f"`{' '.join(map(str, command))}` failed with status {status}; its output is above")


def install_pycuda(report: Callable[[str], None]) -> None:
    """Install nvcc and PyCUDA with pip, telling `report` about each step."""
    _check_prerequisites()
    pip = (sys.executable, "-m", "pip", "install", "--quiet")
    report("Installing nvcc from NVIDIA's wheels")
    _run(*pip, _TOOLKIT)
    importlib.invalidate_caches()
    root = next(root for root in toolkit.wheel_roots() if (root / "bin/nvcc").is_file())

    report("Building PyCUDA, which takes about three minutes")
    with tempfile.TemporaryDirectory() as folder:
        # The linker needs only the driver's name. Its symbols resolve when PyCUDA is loaded.
        compiler, empty_driver = toolkit.find_host_compiler(), Path(folder, "libcuda.so")
        _run(compiler, "-shared", "-x", "c", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", empty_driver)
        _run(
            *pip,
            _PYCUDA,
            "--config-settings=--build-option=--conf:CUDA_ENABLE_CURAND=False",
            PATH=f"{root / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}",
            LIBRARY_PATH=folder,
            LDFLAGS="-Wl,--no-as-needed",
        )
