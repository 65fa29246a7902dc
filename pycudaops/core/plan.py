"""Launch plans: what to run for one call, as plain data that the GPU and the host emulator both execute."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from pathlib import Path
from typing import NamedTuple

from pycudaops.core.magic import INDEX_LIMIT

VECTOR_BYTES = 16
"""The widest access that one thread can make."""

PLAN_CACHE_SIZE = 1024

NULL = 0
"""The argument for an array that a launch goes without."""

_PACKAGE = Path(__file__).resolve().parents[1]
KERNEL_FOLDER = _PACKAGE / "_cuda" if (_PACKAGE / "_cuda").is_dir() else _PACKAGE.parent / "cuda"


class Limits(NamedTuple):
    """What a plan may ask of a device."""

    multiprocessors: int
    shared_bytes: int


class Source(NamedTuple):
    """A `.cu` file and the macros that it is given: the unit of compilation."""

    path: Path
    defines: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, path: str | Path, defines: Mapping[str, int | str]) -> "Source":
        """A relative `path` names one of the package's own files."""
        texts = {name: value if isinstance(value, str) else str(int(value)) for name, value in defines.items()}
        return cls(KERNEL_FOLDER / path, tuple(sorted(texts.items())))

    @property
    def options(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.defines]

    @property
    def text(self) -> str:
        """What a compiler is given. It includes the file, so that errors name it and it finds the headers beside it."""
        return "".join(f"#define {name} {value}\n" for name, value in self.defines) + f'#include "{self.path}"\n'

    def __str__(self) -> str:
        return " ".join([self.path.name, *self.options])


@dataclass(frozen=True)
class Slot:
    """An argument that changes between calls: an index into (array addresses, scalars, scratch addresses)."""

    index: int


Arguments = tuple[Slot | int | float | bytes, ...]


class Launch(NamedTuple):
    """One launch over a 1-D grid. A `bytes` argument is a struct, passed by value."""

    source: Source
    kernel: str
    blocks: int
    threads: int
    arguments: Arguments
    shared_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.kernel}<<<{self.blocks}, {self.threads}, {self.shared_bytes}>>> from {self.source}"


class Plan(NamedTuple):
    """The launches of one call, in order, and the size in bytes of each scratch buffer that they use.

    `places` are offsets in bytes into the first buffer. Each has a slot, after those of the buffers.
    """

    launches: tuple[Launch, ...]
    scratch: tuple[int, ...] = ()
    places: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self.launches))


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def vector_width(itemsize: int, alignment: int, *counts: int) -> int:
    """Return the most elements in one access to an array aligned to `alignment` bytes that divide `counts`."""
    return gcd(min(alignment, VECTOR_BYTES) // itemsize, *counts)


def needs_wide_index(*counts: int) -> bool:
    """Whether a kernel that counts up to these needs `-DWIDE_INDEX=1`."""
    return max(counts) >= INDEX_LIMIT
