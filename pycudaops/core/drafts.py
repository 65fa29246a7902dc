"""Files that appear whole or not at all. Each is written as a hidden draft beside it, and then renamed.

A writer holds a lock on its draft, which ends with its process. That is how an abandoned draft is told from a live one.
"""

import glob
import hashlib
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Windows has no such locks, and needs none: it neither removes nor renames a file that is open.
if sys.platform != "win32":
    import fcntl


def _stem(name: str) -> str:
    return ".pycudaops-" + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]  # The name may be as long as is allowed.


def _inherit(file: BinaryIO, path: Path) -> None:
    """Give a draft the owner and mode of the file that it will replace, as far as we and the file system may."""
    with suppress(FileNotFoundError):
        old = path.stat()
        for owner, group in ((old.st_uid, -1), (-1, old.st_gid)):
            with suppress(OSError):
                os.fchown(file.fileno(), owner, group)
        with suppress(PermissionError):
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))


def lock(file: BinaryIO) -> bool:
    """Wait for the file's lock, which lasts until it is closed. Return False if the file system has no locks."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
            return True
    return False


@contextmanager
def draft_beside(path: Path) -> Iterator[BinaryIO]:
    """Give a new, open file that no other writer has. If the block does not rename it, it is removed."""
    while True:
        draft = path.with_name(f"{_stem(path.name)}-{secrets.token_hex(8)}.partial")
        try:
            with draft.open("xb") as file:
                lock(file)  # Where there are no locks, no draft is ever taken for abandoned.
                if sys.platform != "win32":
                    _inherit(file, path)
                if draft.exists():  # It may have been removed just before the lock was taken.
                    yield file
                    return
        finally:
            draft.unlink(missing_ok=True)


def publish(draft: BinaryIO, path: Path) -> None:
    """Put a finished draft in the place of `path`."""
    draft.flush()
    if sys.platform == "win32":
        draft.close()
    os.replace(draft.name, path)


@contextmanager
def draft_of(path: Path) -> Iterator[BinaryIO]:
    """Give a file to write to, which replaces `path` if the block ends without an error."""
    with draft_beside(path) as draft:
        yield draft
        publish(draft, path)


def remove_abandoned(folder: str, names: Iterable[str]) -> None:
    """Remove the drafts of the files with these `names`, if their writers have died."""
    found = glob.glob(".pycudaops-*.partial", root_dir=folder)
    stems = set(map(_stem, names)) if found else ()
    for name in found:
        if name.rpartition("-")[0] in stems:
            with suppress(OSError):
                _remove_unless_held(Path(folder, name))


def _remove_unless_held(draft: Path) -> None:
    if sys.platform == "win32":
        draft.unlink()
    else:
        with draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
