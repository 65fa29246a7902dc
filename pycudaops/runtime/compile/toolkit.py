"""Finds an nvcc that suits the driver and the card, its host compiler, and CUDA's headers."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pycudaops.core.errors import UnavailableError
from pycudaops.runtime.cuda import libcuda

SYSTEM_ROOT = Path("/usr/local/cuda")
LEAST_VERSION = 12, 0
CONDA_COMMAND = "conda create -n pycudaops -c conda-forge python=3.11 pip pycuda cuda-nvcc=12.9"


class Target(NamedTuple):
    """An architecture such as 90. With `ptx`, the driver finishes the compilation for a newer card."""

    nvcc: Path
    architecture: int
    ptx: bool = False


def wheel_roots() -> list[Path]:
    """Return the toolkit folders that NVIDIA's wheels have put in this environment."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or []
    return [root for folder in folders for root in sorted(Path(folder).glob("cu[0-9]*"), reverse=True)]


def _places() -> Iterator[Path]:
    """Yield where nvcc could be, in the order of preference."""
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin/nvcc")
    yield from (Path(folder, "nvcc").absolute() for folder in os.get_exec_path())
    versions = sorted(SYSTEM_ROOT.parent.glob(f"{SYSTEM_ROOT.name}-*"), reverse=True)
    yield from (root / "bin/nvcc" for root in (Path(sys.prefix), *wheel_roots(), SYSTEM_ROOT, *versions))


def every_nvcc() -> list[Path]:
    # nvcc finds its own parts from the path that it is started by.
    return list(dict.fromkeys(place.resolve() for place in _places() if os.path.isfile(place)))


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


@cache
def _ask(nvcc: Path, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise UnavailableError(f"{nvcc} does not run ({error})") from error


def nvcc_version(nvcc: Path) -> str:
    found = re.search(r"V(\d[\d.]*)", _ask(nvcc, "--version"))
    return found[1] if found else "0.0"


def architectures_of(nvcc: Path) -> list[int]:
    return [int(number) for number in re.findall(r"compute_(\d+)", _ask(nvcc, "--list-gpu-arch"))]


def target_of(nvcc: Path, architecture: int) -> Target:
    """Return the best that `nvcc` can do for a card of `architecture` and this driver, or say why it can do nothing."""
    version, driver = tuple(map(int, nvcc_version(nvcc).split(".")[:2])), libcuda.driver_version()
    name = f"nvcc {nvcc_version(nvcc)} ({nvcc})"
    if version < LEAST_VERSION:
        raise UnavailableError(f"{name} is older than {LEAST_VERSION[0]}.{LEAST_VERSION[1]}")
    usable = [number for number in architectures_of(nvcc) if number <= architecture]
    if not usable:
        raise UnavailableError(f"{name} does not compile for this card, which is sm_{architecture}")
    # A driver runs the machine code of any release with its own major number, but only the PTX that it knows.
    ptx = architecture not in usable
    if version[0] > driver[0] or (ptx and version > driver):
        raise UnavailableError(f"{name} is too new for the driver, which supports CUDA {driver[0]}.{driver[1]}")
    return Target(nvcc, max(usable), ptx)


def wheels_suit(architecture: int) -> bool:
    """NVIDIA's wheels have nvcc only from CUDA 13, which dropped the V100."""
    return libcuda.driver_version() >= (13, 0) and architecture >= 75


def how_to_get_nvcc(architecture: int) -> str:
    if wheels_suit(architecture):
        return "Run `pycudaops setup-gpu`, or set CUDA_HOME to a CUDA toolkit's folder"
    return f"Set CUDA_HOME to a CUDA 12 toolkit's folder, or install pycudaops where you have run `{CONDA_COMMAND}`"


def choose_target(architecture: int) -> Target:
    """Take the first nvcc that gives machine code for the card, else the first that gives PTX, or say what to get."""
    fallback, causes = None, []
    for nvcc in every_nvcc():
        try:
            target = target_of(nvcc, architecture)
        except UnavailableError as error:
            causes.append(str(error))
            continue
        if not target.ptx:
            break
        fallback = fallback or target
    else:
        if not fallback:
            raise UnavailableError(f"{', and '.join(causes) or 'nvcc was not found'}. {how_to_get_nvcc(architecture)}")
        target = fallback
    find_host_compiler()
    return target
