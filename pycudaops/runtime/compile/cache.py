"""The disk cache of compiled code. An entry that is damaged or out of date counts as absent.

Entries are found by what a source's files hold, so another checkout or installation of the same code shares them.
An entry's time is that of its last use, and the oldest go when the cache is over its limit.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from pycudaops.core import settings
from pycudaops.core.drafts import draft_of
from pycudaops.core.source import Source, stamp

_LAYOUT = 2  # Part of every key, so that a release with another layout never opens these entries.
_DEFAULT_LIMIT = 500 * 10**6
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.bin")  # The folder may hold a user's own files too.


class Binary(NamedTuple):
    image: bytes
    signatures: str  # for `signature.load_signatures`
    headers: dict[str, list[int]] | None
    """The size and time of each file that went into it from CUDA or the system. If they are not known, it is stale."""

    def is_current(self) -> bool:
        # Every hit asks this of hundreds of files, so they stay plain strings.
        return self.headers is not None and self.headers == stamps_of(self.headers)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def folder() -> Path:
    return Path(os.environ.get("PYCUDAOPS_CACHE_DIR") or platformdirs.user_cache_path("pycudaops"))


def limit() -> int:
    return settings.megabytes("PYCUDAOPS_CACHE_MB", _DEFAULT_LIMIT)


def entries() -> list[tuple[int, int, Path]]:
    """Return each entry's time, size and path, the most recently used first."""
    stamped = ((stamp(path), path) for path in folder().glob("*.bin") if _ENTRY_NAME.fullmatch(path.name))
    return sorted(((found[1], found[0], path) for found, path in stamped if found), reverse=True)


def stamps_of(paths: Iterable[str | Path]) -> dict[str, list[int]]:
    """Return the `headers` of a `Binary`."""
    return {str(path): list(stamp(path)[:2]) for path in sorted(paths)}


def cached(source: Source, compiler: Path, target: object, build: Callable[[], Binary]) -> Binary:
    """Return the code for `source`, from the cache or else from `build`.

    The compiler is known by its file, so that a hit never runs it.
    """
    files = source.files()
    key = (_LAYOUT, files.digest, source.macros, source.options, str(compiler), stamp(compiler)[:2], target)
    entry = folder() / f"{_digest(repr(key).encode())}.bin"
    room = limit()
    if binary := _read(entry):
        with suppress(OSError):
            os.utime(entry)
        return binary
    binary = build()
    if source.files() == files:  # If a file was edited meanwhile, it is not known which text was compiled.
        _write(entry, binary)
        _evict(room)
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


def _evict(room: int) -> None:
    with suppress(OSError):
        for _, size, path in entries():
            if (room := room - size) < 0:
                path.unlink(missing_ok=True)
