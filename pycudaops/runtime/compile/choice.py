"""Chooses a compiler that suits the driver and the card, or says what to install."""

import os
from importlib.util import find_spec
from typing import NamedTuple

from pycudaops.core.errors import UnavailableError
from pycudaops.runtime.compile import toolkit
from pycudaops.runtime.compile.backend import Compiler, Target
from pycudaops.runtime.compile.nvcc import Nvcc
from pycudaops.runtime.compile.nvrtc import Nvrtc
from pycudaops.runtime.cuda import cards, libcuda

VARIABLE = "PYCUDAOPS_COMPILER"
_KINDS: dict[str, list[type[Nvcc | Nvrtc]]] = {"auto": [Nvcc, Nvrtc], "nvcc": [Nvcc], "nvrtc": [Nvrtc]}


class Choice(NamedTuple):
    target: Target
    reason: str  # why no other compiler was taken


def wanted() -> str:
    if (name := os.environ.get(VARIABLE, "").strip().lower() or "auto") not in _KINDS:
        raise ValueError(f"{VARIABLE} is {os.environ[VARIABLE]!r}, but must be nvcc, nvrtc or auto")
    return name


def candidates() -> tuple[list[Compiler], list[str]]:
    """Return the compilers to try, the preferred first, and why a kind is not among them. This runs none of them."""
    name, causes = wanted(), []
    if name == "auto" and not find_spec("pycuda"):
        name, causes = "nvrtc", ["PyCUDA is not installed"]
    found = {kind.name: kind.installed() for kind in _KINDS[name]}
    causes += [f"{kind} was not found" for kind, compilers in found.items() if not compilers]
    return [compiler for compilers in found.values() for compiler in compilers], causes


def target_of(compiler: Compiler, architecture: int) -> Target:
    """Return the best that it can do for a card of `architecture` and this driver, or say why it can do nothing."""
    version, driver = tuple(map(int, compiler.version().split(".")[:2])), libcuda.driver_version()
    if version < toolkit.LEAST_VERSION:
        raise UnavailableError("{} is older than {}.{}".format(compiler, *toolkit.LEAST_VERSION))
    usable = [number for number in compiler.architectures() if number <= architecture]
    if not usable:
        raise UnavailableError(f"{compiler} does not compile for this card, which is sm_{architecture}")
    # A driver runs the machine code of any release with its own major number, but only the PTX that it knows.
    ptx = architecture not in usable
    if version[0] > driver[0] or (ptx and version > driver):
        raise UnavailableError(f"{compiler} is too new for the driver, which supports CUDA {driver[0]}.{driver[1]}")
    return Target(compiler, max(usable), ptx)


def _remedy(architecture: int) -> str:
    if wanted() == "nvcc":
        return toolkit.how_to_get_nvcc(architecture)
    return f'Run `pip install "pycudaops[cuda{13 if toolkit.cuda_13_suits(architecture) else 12}]"`'


def choose(architecture: int) -> Choice:
    """Take the first compiler that gives machine code for the card, else the first that gives PTX."""
    (compilers, causes), fallback = candidates(), None
    usual = "PyCUDA and nvcc are installed" if wanted() == "auto" else f"{VARIABLE} asks for it"
    for compiler in compilers:
        try:
            target = target_of(compiler, architecture)
            compiler.require_complete()
        except UnavailableError as error:
            causes.append(str(error))
            continue
        is_preferred = isinstance(compiler, Nvcc) or wanted() != "auto"
        choice = Choice(target, usual if is_preferred else ", and ".join(dict.fromkeys(causes)))
        if not target.ptx:
            return choice
        fallback = fallback or choice
        causes.append(f"{compiler} is older than the card")
    if not fallback:
        raise UnavailableError(f"{', and '.join(dict.fromkeys(causes))}. {_remedy(architecture)}")
    return fallback


def target_for(architecture: int) -> Target:
    """An imitated card gets its PTX, or if no compiler here has that, the oldest that there is."""
    if not cards.imitated:
        return choose(architecture).target
    try:
        return choose(architecture).target._replace(ptx=True)
    except UnavailableError:
        compiler = choose(libcuda.first_architecture() or architecture).target.compiler
        return Target(compiler, min(compiler.architectures()), ptx=True)
