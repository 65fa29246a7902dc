"""Finds CUDA's parts on this machine: nvcc and its host compiler, NVRTC, and the headers."""

import importlib.util
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from pycudaops.core.errors import UnavailableError
from pycudaops.runtime.cuda import libcuda

SYSTEM_ROOT = Path("/usr/local/cuda")
LEAST_VERSION = 12, 0
CONDA_COMMAND = "conda create -n pycudaops -c conda-forge python=3.11 pip pycuda cuda-nvcc=12.9"
_NVRTC_NAMES = "libnvrtc.so.13", "libnvrtc.so.12"


def _wheel_roots(pattern: str = "cu[0-9]*") -> list[Path]:
    """Return the toolkit folders that NVIDIA's wheels have put in this environment, the newest first.

    From CUDA 13 the wheels share one, such as nvidia/cu13. Before that each had its own, such as nvidia/cuda_nvrtc.
    """
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or []
    return [root for folder in folders for root in sorted(Path(folder).glob(pattern), reverse=True)]


def _places() -> Iterator[Path]:
    """Yield where nvcc could be, in the order of preference."""
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin/nvcc").absolute()
    yield from (Path(folder, "nvcc").absolute() for folder in os.get_exec_path())
    versions = sorted(SYSTEM_ROOT.parent.glob(f"{SYSTEM_ROOT.name}-*"), reverse=True)
    yield from (root / "bin/nvcc" for root in (Path(sys.prefix), *_wheel_roots(), SYSTEM_ROOT, *versions))


def every_nvcc() -> list[Path]:
    # nvcc finds its own parts from the path that it is started by.
    return list(dict.fromkeys(place.resolve() for place in _places() if os.path.isfile(place)))


def every_nvrtc() -> list[Path]:
    """The wheels come first, so that installing one always takes effect."""
    toolkits = (place.parent.parent for place in _places())
    roots = dict.fromkeys([*_wheel_roots(), *_wheel_roots("cuda_nvrtc"), *toolkits])
    folders = "lib", "lib64", f"lib/{platform.machine()}-linux-gnu"
    places = (root / folder / name for root in roots for folder in folders for name in _NVRTC_NAMES)
    return list(dict.fromkeys(place.resolve() for place in places if os.path.isfile(place)))


def headers_beside(nvrtc: Path) -> list[Path]:
    """Return the folders of CUDA's headers that were installed with an NVRTC."""
    root = next((folder.parent for folder in nvrtc.parents if folder.name in ("lib", "lib64")), nvrtc.parent)
    roots = _wheel_roots("cuda_*") if root.name == "cuda_nvrtc" else [root]
    folders = (each / name for each in roots for name in ("include", "include/cccl"))
    return list(filter(Path.is_dir, folders))


def headers_of(nvcc: Path, wanted: str = "crt/host_defines.h") -> Path | None:
    """A wheel of the runtime alone has cuda_fp16.h, but not the compiler's headers that it includes."""
    folders = nvcc.parents[1] / "include", *nvcc.parents[1].glob("targets/*/include")
    return next((folder for folder in folders if os.path.isfile(folder / wanted)), None)


def find_headers() -> Path:
    for place in _places():
        if len(place.parents) > 1 and (found := headers_of(place.resolve()) or headers_of(place)):
            return found
    raise UnavailableError(
        "CUDA's headers were not found. Run `pip install 'cuda-toolkit[nvcc,cccl]==13.0.*'`, "
        "or set CUDA_HOME to a CUDA toolkit's folder"
    )


def conda_compiler(nvcc: Path) -> Path | None:
    """conda installs a g++ that its nvcc accepts beside it, under a longer name."""
    return next(nvcc.parent.glob("*-conda-linux-gnu-g++"), None)


def find_host_compiler() -> Path:
    compiler = shutil.which("g++") or next(filter(None, map(conda_compiler, every_nvcc())), None)
    if not compiler:
        raise UnavailableError("the host compiler, g++, was not found. Install it with `apt install g++`")
    return Path(compiler)


def cuda_13_suits(architecture: int) -> bool:
    """It dropped the V100. NVIDIA's wheels have no nvcc before it."""
    return libcuda.driver_version() >= (13, 0) and architecture >= 75


def how_to_get_nvcc(architecture: int) -> str:
    if cuda_13_suits(architecture):
        return "Run `pycudaops setup-gpu`, or set CUDA_HOME to a CUDA toolkit's folder"
    return f"Set CUDA_HOME to a CUDA 12 toolkit's folder, or install pycudaops where you have run `{CONDA_COMMAND}`"
