"""Describes this machine's GPU set-up, and how to get whatever is missing."""

import importlib.metadata
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pycudaops.core.errors import CompileError, Error
from pycudaops.core.source import Source
from pycudaops.runtime.compile import cache, choice, toolkit
from pycudaops.runtime.compile.nvcc import Nvcc
from pycudaops.runtime.compile.nvrtc import Nvrtc
from pycudaops.runtime.cuda import cards, driver, libcuda
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.kernel import Kernel

_TRIAL = '#include "elements.cuh"\nextern "C" __global__ void trial() {}'


def _cards() -> str:
    driver.start()
    found = enumerate(map(libcuda.card_of, range(libcuda.device_count())))
    return "\n".join(
        f"{i}: {name}, sm_{limits.architecture}, {size / 2**30:.0f} GiB" for i, (name, size, limits) in found
    )


def _installed(kind: type[Nvcc | Nvrtc], remedy: str) -> str:
    if not (found := kind.installed()):
        raise Error(remedy)
    return "\n".join(f"{compiler.version()}, {compiler.path}" for compiler in found)


def _choice() -> choice.Choice:
    cards.require_supported(architecture := Gpu.default().context.architecture)
    return choice.choose(architecture)


def _compiler() -> str:
    target, reason = _choice()
    return f"{target.compiler.name} {target.compiler.version()}, since {reason}"


def _together() -> str:
    """Versions do not tell all, for example whether nvcc takes this g++. So a kernel is compiled and run."""
    try:
        compiler = _choice().target.compiler
        Kernel(Gpu.default, Source.of(Path("<trial>"), {}, code=_TRIAL), "trial")(grid=1, block=1)
        Gpu.default().wait(stream=0)
    except CompileError as error:
        cause = next((line for line in str(error).splitlines() if "error" in line or "fatal" in line), error)
        if isinstance(compiler, Nvrtc):
            return f"no: NVRTC fails ({cause})"
        return (
            f"no: nvcc fails ({cause}).\nSet {choice.VARIABLE}=nvrtc, or get an nvcc with a g++ that it takes: "
            + toolkit.CONDA_COMMAND
        )
    except Error as error:
        return f"no: {error}"
    return "yes: a kernel was compiled, and the card ran it"


def _pycuda() -> str:
    try:
        return importlib.metadata.version("pycuda")
    except importlib.metadata.PackageNotFoundError:
        raise Error("only GPUArrays, KernelRegistry and neon need it. For those, run `pycudaops setup-gpu`") from None


def _cache() -> str:
    folder = cache.folder()
    sizes = [size for _, size, _ in cache.entries()]
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    state = "" if writable else ". It cannot be written: set PYCUDAOPS_CACHE_DIR"
    return f"{folder}, {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} of {cache.limit() / 1e6:.0f} MB{state}"


_PROBES: dict[str, Callable[[], str]] = {
    "card": _cards,
    "driver": lambda: "supports CUDA {}.{}".format(*libcuda.driver_version()),
    "NVRTC": partial(_installed, Nvrtc, "the extras cuda12 and cuda13 bring it. With PyCUDA and nvcc it is not needed"),
    "nvcc": partial(_installed, Nvcc, "`pycudaops setup-gpu` brings it. With NVRTC it is not needed"),
    "host compiler": lambda: str(toolkit.find_host_compiler()),
    "PyCUDA": _pycuda,
    "compiler": _compiler,
    "work together": _together,
    "cache": _cache,
}


def survey() -> dict[str, str]:
    findings = {}
    for part, probe in _PROBES.items():
        try:
            findings[part] = probe()
        except (Error, ValueError) as error:
            findings[part] = f"missing: {error}"
    return findings
