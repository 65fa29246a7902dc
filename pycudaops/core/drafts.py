"""Files that appear whole or not at all. Each is written as a hidden draft beside it, and then renamed."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _stem(name: str) -> str:
    return ".pycudaops-" + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]  # The name may be as long as is allowed.


@contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """Give a path that no other writer has. If the block does not rename it, it is removed."""
    draft = path.with_name(f"{_stem(path.name)}-{secrets.token_hex(8)}.partial")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Give a private path to write to, which replaces `path` if the block ends without an error."""
    with draft_beside(path) as draft:
        yield draft
        draft.replace(path)


def remove_abandoned(paths: Iterable[str]) -> None:
    """Remove any drafts of `paths`, which no one may be writing."""
    stems = {(folder, _stem(name)) for folder, name in map(os.path.split, paths)}
    for folder in {folder for folder, _ in stems}:
        with suppress(OSError):
            for draft in Path(folder).glob(".pycudaops-*.partial"):
                if (folder, draft.name.rpartition("-")[0]) in stems:
                    draft.unlink()
