"""`Source`: CUDA code with its macros and options, which is the unit of compilation."""

import hashlib
import math
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import CUDA_TYPES

_PACKAGE = Path(__file__).resolve().parents[1]
KERNEL_FOLDER = _PACKAGE / "_cuda" if (_PACKAGE / "_cuda").is_dir() else _PACKAGE.parent / "cuda"

# nvcc hands its options to a shell, and splits lists of folders at commas.
_SAFE_OPTION = re.compile(r"[\w=.,:+/-]+", re.ASCII)
_SAFE_FOLDER = re.compile(r"[\w=.:+/@ -]+")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*(["<])([^">\n]+)', re.MULTILINE)


def header_folders(root: Path) -> tuple[Path, Path]:
    """Return the folders that find our headers in `root`: the shared ones by name, and a family's by its folder too."""
    return root / "include", root


def _macro_text(name: object, value: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"defines has the name {name!r}, but names must be strings")
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"defines has the name {name!r}, but names must be C identifiers")
    if isinstance(value, int | np.bool_ | Integral):
        return str(int(value))
    if isinstance(value, Real) and math.isfinite(value):
        return repr(float(value))
    if isinstance(value, np.dtype) and value.name in CUDA_TYPES and value.isnative:
        return CUDA_TYPES[value.name]
    if not isinstance(value, str):
        raise TypeError(f"define {name} is {value!r}, but must be a finite number, a string or a dtype that CUDA has")
    if not re.fullmatch(r"[\w.+-]+( \w+)*", value, re.ASCII):
        raise ValueError(f"define {name} is {value!r}, but must be a number or a plain name")
    return value


def _strings(name: str, values: Iterable[Any]) -> list[str]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} is {values!r}, but must be a list")
    items = [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} is {items!r}, but must hold strings or paths")
    return items


def _include_dir(text: str) -> Path:
    folder = Path(text).absolute()
    if not _SAFE_FOLDER.fullmatch(str(folder)):
        raise ValueError(f"include_dirs has {str(folder)!r}, but may hold only letters, digits, spaces and _=.:+/@-")
    if not folder.is_dir():
        raise ValueError(f"include_dirs has {str(folder)!r}, but each must be a folder that exists")
    return folder


def _option(text: str) -> str:
    if not _SAFE_OPTION.fullmatch(text):
        raise ValueError(f"options has {text!r}, but each must be one word of letters, digits and _=.,:+/-")
    return text


def stamp(path: str | Path) -> tuple[int, ...]:
    """Return a file's size and times, which change when it does. They are empty if it does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Files(NamedTuple):
    """A source's file and those that it includes, apart from CUDA's and the system's."""

    paths: frozenset[Path]
    digest: str  # of what they hold, and not of where they are
    stamps: dict[Path, tuple[int, ...]]  # also of each place where a header was looked for in vain


_scans = BoundedCache[tuple[object, ...], Files](limit=1024)


class Source(NamedTuple):
    """Make one with `Source.of`, which checks everything that will reach a compiler."""

    path: Path
    macros: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[Path, ...] = ()
    options: tuple[str, ...] = ()  # for the compiler
    code: str | None = None  # If it is given there is no file, and `path` is only what errors call it.

    @classmethod
    def of(
        cls,
        path: Path,
        macros: Mapping[str, object],
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
        code: str | None = None,
    ) -> "Source":
        if re.search(r'["\\\r\n]', str(path)):
            raise ValueError(f"path is {str(path)!r}, but must hold no quote, backslash or newline")
        if code is None and not path.is_file():
            raise ValueError(f"path is {str(path)!r}, but must name a .cu file that exists")
        return cls(
            path,
            tuple(sorted((name, _macro_text(name, value)) for name, value in macros.items())),
            tuple(map(_include_dir, _strings("include_dirs", include_dirs))),
            tuple(map(_option, _strings("options", options))),
            code,
        )

    @property
    def text(self) -> str:
        """What a compiler is given. It includes the file, so that errors name it and it finds the headers beside it.

        As options, the macros would reach nvcc's shell, and CUDA's implicit headers, which use names such as `T`.
        """
        # PyCUDA spends a run of the preprocessor on any text that holds the word without this space.
        body = f'# include "{self.path}"' if self.code is None else f'#line 1 "{self.path}"\n{self.code}'
        return "".join(f"#define {name} {value}\n" for name, value in self.macros) + body + "\n"

    @property
    def searched(self) -> tuple[Path, ...]:
        """The folders where its headers are looked for, before CUDA's and the system's."""
        return *self.include_dirs, *header_folders(KERNEL_FOLDER)

    def files(self) -> Files:
        """Return the files as they are now. They are read again only if one has been touched."""
        key = self.path, self.include_dirs, self.code
        known = _scans.get(key)
        if known is None or any(stamp(path) != then for path, then in known.stamps.items()):
            known = _scans.keep(key, self._scan())
        return known

    def _scan(self) -> Files:
        """Follow every `#include`, also those that a condition leaves out, in the order that a compiler searches."""
        stamps, paths, digest = {self.path: stamp(self.path)}, set[Path](), hashlib.sha256()

        def visit(text: bytes, beside: tuple[Path, ...]) -> None:
            digest.update(hashlib.sha256(text).digest())
            for quote, name in _INCLUDE.findall(text.removeprefix(BOM_UTF8)):
                for folder in (*beside, *self.searched) if quote == b'"' else self.searched:
                    stamps.setdefault(path := folder / os.fsdecode(name), stamp(path))
                    if path.is_file():
                        read(path)
                        break

        def read(path: Path) -> None:
            if (real := path.resolve()) not in paths:
                paths.add(real)
                visit(path.read_bytes(), (path.parent,))

        if self.code is None:
            read(self.path)
        else:
            visit(self.code.encode(), ())
        return Files(frozenset(paths), digest.hexdigest(), stamps)

    def __str__(self) -> str:
        return " ".join([str(self.path), *(f"-D{name}={value}" for name, value in self.macros), *self.options])
