"""`Compiler`: what nvcc and NVRTC each offer. Everything else about compiling is written once, above it."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from pycudaops.core.errors import CompileError
from pycudaops.core.source import Source
from pycudaops.runtime.cuda import cards

STANDARD = "-std=c++17"

_ARCHITECTURE_OPTION = re.compile(
    r"(?<!\S)(?:-arch|--gpu-architecture|-code|--gpu-code|-gencode|--generate-code)[= ]\S+"
)


class Output(NamedTuple):
    image: bytes
    ptx: str
    other_files: set[Path] | None  # those that went into it beside the source's own, or None if they are not known


@dataclass(frozen=True)
class Compiler(ABC):
    """One installed compiler. In its methods, `arch` is a name such as "sm_90a", or "compute_90" for PTX."""

    name: ClassVar[str]
    path: Path

    def __str__(self) -> str:
        return f"{self.name} {self.version()} ({self.path})"

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def architectures(self) -> list[int]: ...

    @abstractmethod
    def require_complete(self) -> None:
        """Raise `UnavailableError` if something else that it needs is not installed."""

    @abstractmethod
    def own_text(self, source: Source, arch: str, *, needs_every_macro: bool) -> str:
        """Return the source's own files after preprocessing, without CUDA's and the system's."""

    @abstractmethod
    def compile(self, source: Source, text: str, arch: str) -> Output:
        """Compile `text`, which is the source's with our own code around it."""


def architectures_named(source: Source) -> dict[int, str]:
    """Return those in its options, each with its suffix. With "a", as in sm_90a, code runs on no other card."""
    named = " ".join(_ARCHITECTURE_OPTION.findall(" ".join(source.options)))
    return {int(number): suffix for number, suffix in sorted(re.findall(r"(?:sm|compute)_(\d+)([af]?)", named))}


class Target(NamedTuple):
    """An architecture such as 90. With `ptx`, the driver finishes the compilation for a newer card."""

    compiler: Compiler
    architecture: int
    ptx: bool = False

    def arch_for(self, source: Source) -> str:
        """Return the compiler's name for the card. A source can add only the suffix for the card's own instructions."""
        suffixes, number = architectures_named(source), self.architecture
        if number not in suffixes and set(suffixes.values()) == {"a"}:
            wanted = " or ".join(f"sm_{each}a" for each in suffixes)
            raise CompileError(f"{source} asks for the instructions of {wanted}, but this card is sm_{number}")
        return f"{'compute' if self.ptx else 'sm'}_{number}{suffixes.get(number, '')}"


def common_options(source: Source) -> list[str]:
    """Return the source's options without those that name a card, and ours that both compilers take."""
    options = _ARCHITECTURE_OPTION.sub("", " ".join(source.options)).split()
    if not any(option.lstrip("-").startswith("std") for option in options):
        options.append(STANDARD)
    if cards.imitated:
        options.append(f"-DIMITATED_ARCH={10 * cards.imitated.architecture}")
    return options


def failure(source: Source, output: str) -> CompileError:
    return CompileError(f"{source} did not compile:\n{output}")
