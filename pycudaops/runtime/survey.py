"""Describes this machine's GPU set-up, and how to get whatever is missing."""

import importlib.metadata
import os
from collections.abc import Callable

from pycudaops.core.errors import Error
from pycudaops.runtime import cache, driver, libcuda, toolkit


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
    nvcc = toolkit.find_nvcc()
    return f"{toolkit.nvcc_version(nvcc)}, {nvcc}"


def _pycuda() -> str:
    try:
        return importlib.metadata.version("pycuda")
    except importlib.metadata.PackageNotFoundError:
        raise Error("run `pycudaops setup-gpu`") from None


def _cache() -> str:
    folder = cache.folder()
    sizes = [entry.stat().st_size for entry in folder.glob("*.bin")]
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    state = "" if writable else ". It cannot be written: set PYCUDAOPS_CACHE_DIR"
    return f"{folder}, {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB{state}"


_PROBES: dict[str, Callable[[], str]] = {
    "card": _cards,
    "driver": lambda: "supports CUDA {}.{}".format(*libcuda.driver_version()),
    "nvcc": _nvcc,
    "host compiler": lambda: str(toolkit.find_host_compiler()),
    "PyCUDA": _pycuda,
    "cache": _cache,
}


def survey() -> dict[str, str]:
    findings = {}
    for part, probe in _PROBES.items():
        try:
            findings[part] = probe()
        except Error as error:
            findings[part] = f"missing: {error}"
    return findings
