"""The disk cache of compiled code. An entry that is damaged or out of date counts as absent."""

import hashlib
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from pycudaops.core.drafts import draft_of
from pycudaops.core.plan import Source

_LAYOUT = 1  # Part of every key, so that a release with another layout never opens these entries.


class Binary(NamedTuple):
    """Compiled code, the declarations of its kernels, and the digest of every file that went into it."""

    image: bytes
    declarations: str
    inputs: dict[str, str]

    def is_current(self) -> bool:
        try:
            return all(_digest(Path(path).read_bytes()) == digest for path, digest in self.inputs.items())
        except OSError:
            return False


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def folder() -> Path:
    return Path(os.environ.get("PYCUDAOPS_CACHE_DIR") or platformdirs.user_cache_path("pycudaops"))


def entry_for(source: Source, compiler: Path, *settings: object) -> Path:
    """Return where the code for `source` belongs. The compiler is known by its file, so that a hit never runs it."""
    status = compiler.stat()
    key = (_LAYOUT, str(source.path), source.defines, str(compiler), status.st_size, status.st_mtime_ns, settings)
    return folder() / f"{_digest(repr(key).encode())}.bin"


def digest_inputs(folder: Path, started: float) -> dict[str, str]:
    """Digest every file that the preprocessor entered, going by the output that a compiler kept in `folder`.

    A file edited since the compiler `started` gets a digest that nothing has.
    """
    markers = (re.findall(rb'^# 1 "([^<].*)" 1', kept.read_bytes(), re.MULTILINE) for kept in folder.glob("*.ii"))
    paths = {Path(os.fsdecode(name)) for names in markers for name in names}
    return {
        str(path): "" if started < path.stat().st_mtime <= time.time() else _digest(path.read_bytes())
        for path in sorted(paths)
    }


def read(entry: Path) -> Binary | None:
    try:
        checksum, _, content = entry.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _digest(content).encode():
        return None
    header, _, image = content.partition(b"\n")
    binary = Binary(image, *json.loads(header))
    return binary if binary.is_current() else None


def write(entry: Path, binary: Binary) -> None:
    """Store `binary`, if the cache can be written. Readers see the old entry or the new one, never a part."""
    content = json.dumps([binary.declarations, binary.inputs]).encode() + b"\n" + binary.image
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with draft_of(entry) as draft:
            draft.write_bytes(_digest(content).encode() + b"\n" + content)
