"""Describes this machine's GPU set-up, and how to get whatever is missing."""

import importlib.metadata
import os
from collections.abc import Callable

from pycudaops.core.errors import CompileError, Error
from pycudaops.runtime.compile import cache, toolkit
from pycudaops.runtime.cuda import cards, driver, libcuda
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.registry import KernelRegistry

_TRIAL = '#include "elements.cuh"\nextern "C" __global__ void trial() {}'


def _cards() -> str:
    cuda = driver.load()
    with driver.translated_errors():
        return "\n".join(
            "{}: {}, sm_{}{}, {:.0f} GiB".format(
                i, card.name(), *card.compute_capability(), card.total_memory() / 2**30
            )
            for i, card in enumerate(map(cuda.Device, range(cuda.Device.count())))
        )


def _nvcc() -> str:
    if not (found := toolkit.every_nvcc()):
        raise Error("nvcc was not found. Run `pycudaops setup-gpu`, or set CUDA_HOME to a CUDA toolkit's folder")
    return "\n".join(f"{toolkit.nvcc_version(nvcc)}, {nvcc}" for nvcc in found)


def _together() -> str:
    """Versions do not tell all, for example whether nvcc takes this g++. So a kernel is compiled and run."""
    try:
        driver.require_recent()
        if architecture := libcuda.first_architecture():  # These come first, since they need no PyCUDA.
            cards.require_supported(architecture)
            toolkit.choose_target(architecture)
        with KernelRegistry() as registry:
            registry.kernel_from_source(_TRIAL, "trial")(grid=1, block=1)
            (gpu := Gpu.default()).wait(stream=0)
        nvcc = toolkit.choose_target(gpu.context.architecture).nvcc
    except CompileError as error:
        cause = next((line for line in str(error).splitlines() if "error" in line or "fatal" in line), error)
        return f"no: nvcc fails ({cause}).\nThis gives an nvcc with a g++ that it takes: {toolkit.CONDA_COMMAND}"
    except Error as error:
        return f"no: {error}"
    return f"yes: nvcc {toolkit.nvcc_version(nvcc)} compiled a kernel, and the card ran it"


def _pycuda() -> str:
    try:
        return importlib.metadata.version("pycuda")
    except importlib.metadata.PackageNotFoundError:
        raise Error("run `pycudaops setup-gpu`") from None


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
    "nvcc": _nvcc,
    "host compiler": lambda: str(toolkit.find_host_compiler()),
    "PyCUDA": _pycuda,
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
