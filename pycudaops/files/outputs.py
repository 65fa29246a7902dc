"""Writes outputs. A file appears whole or not at all, and a stream is written to and never replaced."""

import errno
import os
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from pycudaops.core.drafts import draft_beside, publish
from pycudaops.files import records

STANDARD_STREAM = Path("-")

Content = bytes | tuple[bytes | memoryview, ...]
"""A file's bytes, or its parts in order. Joining large parts would copy them, and hold the GIL meanwhile."""

_MOST_LINKS = 40  # as the kernel allows


def descriptor_named(path: Path) -> int | None:
    """Return N if `path` leads to /dev/fd/N, as /dev/stdout does. Opening that anew would lose the shell's `>>`."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not os.path.islink(path):
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device such as /dev/null, or one of this process's open files."""
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or path == STANDARD_STREAM or descriptor_named(path) is not None


def real_path_finder() -> Callable[[Path], str]:
    """Return an `os.path.realpath` that resolves each folder only once, since a run may name millions of files."""
    real_folder = cache(os.path.realpath)

    def real_path(path: Path) -> str:
        folder, name = os.path.split(path)
        if name in ("", "..") or os.path.islink(path):
            return os.path.realpath(path)
        return os.path.join(real_folder(folder), name)

    return real_path


def known_suffix(path: Path, suffixes: Collection[str]) -> str:
    """Return the suffix of `path` in lower case, or raise `ValueError` if it is none of `suffixes`."""
    if (suffix := path.suffix.lower()) not in suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(suffixes)}")
    return suffix


def make_folders(paths: Iterable[Path]) -> None:
    """Make the missing folders of these outputs. Where that fails, `check` says what is wrong."""
    for folder in {path.parent for path in paths}:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)


def check(path: Path, inputs: Sequence[Path] = ()) -> None:
    """Raise `ValueError` if `path` cannot, or must not, be written."""
    if is_stream(path):
        return
    target = os.path.realpath(path)
    if os.path.isdir(target) or not (os.path.isdir(folder := os.path.dirname(target)) and os.access(folder, os.W_OK)):
        raise ValueError(f"{path} cannot be written. Name a file in a folder that exists and that you may write to")
    if target in map(os.path.realpath, inputs):
        raise ValueError(f"{path} is one of the images. Choose another name for the output")
    # A rename would replace it all the same, and root may write to anything, so the mode is read too.
    writers = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    if os.path.exists(target) and not (os.access(target, os.W_OK) and os.stat(target).st_mode & writers):
        raise ValueError(f"{path} is read-only. Make it writable, or choose another name for the output")


def _write_standard_output(content: bytes) -> None:
    """Go round Python's buffer. It would fail again at exit, and without it `sys.stdout` drops a short write's rest."""
    if sys.stdout is None:
        raise OSError(errno.EBADF, "it is closed")
    sys.stdout.flush()
    sink, rest = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer), memoryview(content)
    while rest:
        rest = rest[sink.write(rest) or 0 :]


def _write_stream(path: Path, content: bytes) -> None:
    descriptor = 1 if path == STANDARD_STREAM else descriptor_named(path)
    if descriptor == 1:
        _write_standard_output(content)
        return
    with open(path if descriptor is None else descriptor, "wb", closefd=descriptor is None) as stream:
        stream.write(content)


def _parts(content: Content) -> Sequence[bytes | memoryview]:
    return content if isinstance(content, tuple) else [content]


def failure(path: Path, reason: str | None) -> ValueError:
    name = "standard output" if path == STANDARD_STREAM else path
    return ValueError(f"{name} cannot be written ({reason}). Make room, or choose another")


def give_name(draft: BinaryIO, path: Path, claim: records.Claim | None) -> None:
    """Put a draft that is on the disk in the place of `path`. With a claim, it goes on the record too."""
    target = Path(os.path.realpath(path))
    if claim:
        records.publish(draft, target, claim)
    else:
        publish(draft, target)


def write(contents: Mapping[Path, Content], claims: Mapping[Path, records.Claim] | None = None) -> None:
    """No file takes its name until all are whole and on the disk. A failure raises `ValueError` with one line."""
    try:
        with ExitStack() as cleanup:
            drafts = {}
            for path in (path for path in contents if not is_stream(path)):
                drafts[path] = draft = cleanup.enter_context(draft_beside(Path(os.path.realpath(path))))
                draft.writelines(_parts(contents[path]))
                draft.flush()
                os.fsync(draft)
            for path in (path for path in contents if path not in drafts):
                _write_stream(path, b"".join(_parts(contents[path])))
            for path, draft in drafts.items():
                give_name(draft, path, claims[path] if claims else None)
    except BrokenPipeError:
        raise  # The reader wants no more, as with `| head`.
    except OSError as error:
        is_record = os.path.basename(error.filename or "") == records.NAME
        raise failure(Path(error.filename) if is_record else path, error.strerror) from None
