"""The disk cache of compiled code. An entry that is damaged or out of date counts as absent.

Entries are found by what a source's files hold, so another checkout or installation of the same code shares them.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from pycudaops.core.drafts import draft_of
from pycudaops.core.source import Source, stamp

_LAYOUT = 2  # Part of every key, so that a release with another layout never opens these entries.


class Binary(NamedTuple):
    image: bytes
    signatures: str  # for `signature.load_signatures`
    headers: dict[str, list[int]]  # the size and time of each file that went into it from CUDA or the system

    def is_current(self) -> bool:
        return all(list(stamp(path)[:2]) == then for path, then in self.headers.items())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def folder() -> Path:
    return Path(os.environ.get("PYCUDAOPS_CACHE_DIR") or platformdirs.user_cache_path("pycudaops"))


def other_headers(source: Source, preprocessed: str) -> dict[str, list[int]]:
    """Stamp each file that the preprocessor entered, but for the source's own."""
    paths = {Path(name).resolve() for name in set(re.findall(r'^# 1 "([^<].*)" 1', preprocessed, re.MULTILINE))}
    return {str(path): list(stamp(path)[:2]) for path in sorted(paths - source.files().paths)}


def cached(source: Source, compiler: Path, settings: object, build: Callable[[], Binary]) -> Binary:
    """Return the code for `source`, from the cache or else from `build`.

    The compiler is known by its file, so that a hit never runs it.
    """
    files = source.files()
    key = (_LAYOUT, files.digest, source.macros, source.options, str(compiler), stamp(compiler)[:2], settings)
    entry = folder() / f"{_digest(repr(key).encode())}.bin"
    if binary := _read(entry):
        return binary
    binary = build()
    if source.files() == files:  # If a file was edited meanwhile, it is not known which text was compiled.
        _write(entry, binary)
    return binary


def _read(entry: Path) -> Binary | None:
    try:
        checksum, _, content = entry.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _digest(content).encode():
        return None
    header, _, image = content.partition(b"\n")
    binary = Binary(image, *json.loads(header))
    return binary if binary.is_current() else None


def _write(entry: Path, binary: Binary) -> None:
    """Store `binary`, if the cache can be written. Readers see the old entry or the new one, never a part."""
    content = json.dumps([binary.signatures, binary.headers]).encode() + b"\n" + binary.image
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with draft_of(entry) as draft:
            draft.write(_digest(content).encode() + b"\n" + content)
