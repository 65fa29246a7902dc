"""Builds PyCUDA into the current environment, against this machine's CUDA toolkit or else NVIDIA's wheels."""

import importlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pycudaops.core.errors import Error, UnavailableError
from pycudaops.runtime.compile import choice, toolkit
from pycudaops.runtime.compile.nvcc import Nvcc
from pycudaops.runtime.cuda import cards, driver, libcuda

_TOOLKIT = "cuda-toolkit[nvcc,cccl,profiler]==13.0.*"  # nvidia-cuda-nvcc alone pulls an nvvm that cannot compile.
_PYCUDA = "pycuda==2026.1"
_PYCUDAS_HEADER = "cudaProfiler.h"  # Small installations leave it out.
_USUAL_ARCHITECTURE = 80  # for a cluster's login node, which has the driver but no card


def _architecture() -> int:
    return libcuda.first_architecture() or _USUAL_ARCHITECTURE


def _usable_toolkit() -> tuple[Nvcc, Path] | None:
    """Return an nvcc that suits this machine, and the folder of its headers."""
    for nvcc in Nvcc.installed():
        with suppress(UnavailableError):
            if choice.target_of(nvcc, _architecture()) and (headers := toolkit.headers_of(nvcc.path, _PYCUDAS_HEADER)):
                return nvcc, headers
    return None


def _check_cuda() -> None:
    driver.require_recent()
    cards.require_supported(architecture := _architecture())
    if not toolkit.cuda_13_suits(architecture) and not _usable_toolkit():
        raise UnavailableError(
            f"this driver or card needs CUDA 12, and no such toolkit with {_PYCUDAS_HEADER} was found. "
            + toolkit.how_to_get_nvcc(architecture)
        )


def _check_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise UnavailableError("Python's headers were not found. Install them with `apt install python3-dev`")


def _check_prerequisites() -> None:
    missing = []
    for check in (_check_cuda, toolkit.find_host_compiler, _check_python_headers):
        try:
            check()
        except UnavailableError as error:
            missing.append(str(error))
    if missing:
        raise UnavailableError("\n".join(missing))


def _run(*command: str | Path, **environment: str) -> None:
    if status := subprocess.run(command, env=os.environ | environment).returncode:
        raise Error(f"`{' '.join(map(str, command))}` failed with status {status}; its output is above")


def _in_front(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def install_pycuda(report: Callable[[str], None]) -> None:
    """Install PyCUDA with pip, and nvcc if there is none that suits. `report` is told about each step."""
    _check_prerequisites()
    pip = (sys.executable, "-m", "pip", "install", "--quiet")
    if not _usable_toolkit():
        report("Installing nvcc from NVIDIA's wheels")
        _run(*pip, _TOOLKIT)
        importlib.invalidate_caches()
    if not (found := _usable_toolkit()):
        raise UnavailableError("the nvcc in NVIDIA's wheels does not run here. Set CUDA_HOME to a toolkit's folder")
    nvcc, headers = found

    report(f"Building PyCUDA against CUDA {nvcc.version()}, which takes about three minutes")
    with tempfile.TemporaryDirectory() as folder:
        # The linker needs only the driver's name. Its symbols resolve when PyCUDA is loaded.
        compiler, empty_driver = toolkit.find_host_compiler(), Path(folder, "libcuda.so")
        _run(compiler, "-shared", "-x", "c", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", empty_driver)
        _run(
            *pip,
            "--no-cache-dir",  # pip would take a wheel that it once built against another CUDA.
            _PYCUDA,
            "--config-settings=--build-option=--conf:CUDA_ENABLE_CURAND=False",
            PATH=_in_front(nvcc.path.parent, "PATH"),
            CPATH=_in_front(headers, "CPATH"),
            LIBRARY_PATH=folder,
            LDFLAGS="-Wl,--no-as-needed",
        )
