"""Finds nvcc, the host compiler and CUDA's headers, and picks what to compile for."""

import importlib.util
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pycudaops.core.errors import UnavailableError

SYSTEM_ROOT = Path("/usr/local/cuda")


class Target(NamedTuple):
    """An architecture such as 90. With `ptx`, the driver finishes the compilation for a newer card."""

    architecture: int
    ptx: bool = False


def wheel_roots() -> list[Path]:
    """Return the toolkit folders that NVIDIA's wheels have put in this environment."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or []
    return [root for folder in folders for root in sorted(Path(folder).glob("cu[0-9]*"), reverse=True)]


def _find(relative: str) -> Path | None:
    roots = [Path(home)] if (home := os.environ.get("CUDA_HOME")) else []
    if on_path := shutil.which("nvcc"):
        roots += [Path(on_path).absolute().parents[1], Path(on_path).resolve().parents[1]]
    candidates = (root / relative for root in [*roots, *wheel_roots(), SYSTEM_ROOT])
    return next((path for path in candidates if path.is_file()), None)


def find_nvcc() -> Path:
    on_path = None if os.environ.get("CUDA_HOME") else shutil.which("nvcc")
    nvcc = on_path or _find("bin/nvcc") or shutil.which("nvcc")
    if not nvcc:
        raise UnavailableError(
            "nvcc was not found. Run `pycudaops setup-gpu`, or set CUDA_HOME to a CUDA toolkit's folder"
        )
    return Path(nvcc).resolve()  # nvcc finds its own parts from the path that it is started by.


def find_headers() -> Path:
    # A wheel of the runtime alone has cuda_fp16.h, but not the compiler's headers that it includes.
    header = _find("include/crt/host_defines.h")
    if not header:
        raise UnavailableError(
            "CUDA's headers were not found. Run `pip install 'cuda-toolkit[nvcc,cccl]==13.0.*'`, "
            "or set CUDA_HOME to a CUDA toolkit's folder"
        )
    return header.parents[1]


def find_host_compiler() -> Path:
    compiler = shutil.which("g++")
    if not compiler:
        raise UnavailableError("the host compiler, g++, was not found. Install it with `apt install g++`")
    return Path(compiler)


@cache
def _ask(nvcc: Path, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise UnavailableError(f"{nvcc} does not run ({error}). Set CUDA_HOME to a working toolkit") from error


def nvcc_version(nvcc: Path) -> str:
    found = re.search(r"V(\d[\d.]*)", _ask(nvcc, "--version"))
    return found[1] if found else "of unknown version"


def choose_target(nvcc: Path, architecture: int) -> Target:
    """Return the best that `nvcc` can do for a card of `architecture`."""
    known = [int(number) for number in re.findall(r"compute_(\d+)", _ask(nvcc, "--list-gpu-arch"))]
    usable = [number for number in known if number <= architecture]
    if not usable:
        raise UnavailableError(
            f"this card is sm_{architecture}, which is too old for nvcc {nvcc_version(nvcc)}. Use CUDA 12, "
            "for example conda-forge's `pycuda` and `cuda-nvcc=12.9`"
        )
    return Target(max(usable), ptx=architecture not in usable)


def require_compilers(architecture: int) -> Target:
    """Return what to compile for, or raise `UnavailableError` if a compiler is missing or cannot serve this card."""
    find_host_compiler()
    return choose_target(find_nvcc(), architecture)
