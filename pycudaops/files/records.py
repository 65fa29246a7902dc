"""The record of what each output was made from. It is a hidden file in the outputs' folder.

A line says that a file of some name, size and time was made in some way. That stays true whatever happens later, so
lines are only ever added, and one that is lost or torn can make an output unknown but never wrongly current. The line
is added before its output takes its name, so `kill -9` leaves no output without one.

A line is three JSON values between tabs: [name, size, time in ns], the `Recipe`, and [frames, cuts] of the `Entry`.
"""

import json
import mmap
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pycudaops.core import drafts

NAME = ".pycudaops-record-1"
"""The number is the format's version. A release with another format writes another file, and misreads nothing."""

Stamp = tuple[int, int]
"""A file's size, and the time of its last change in nanoseconds. Moving a data set keeps both."""


class Recipe(NamedTuple):
    """The job that an output belongs to."""

    sources: tuple[str, ...]  # a clip or two images, by their paths from the output's folder
    options: tuple[str, ...]  # those that change its content, each as on the command line
    device: str  # "gpu" or "cpu", whose results differ a little. It is empty while a cluster is free to choose.
    named_by: str  # the pattern or the list. It only serves to find the outputs that those no longer name.

    def difference_from(self, wanted: "Recipe") -> str:
        """Return how this one's output was made otherwise than is `wanted`, or an empty string."""
        if self.sources != wanted.sources:
            return f"from {' and '.join(self.sources)}, not {' and '.join(wanted.sources)}"
        if self.options != wanted.options:
            old = " ".join(option for option in self.options if option not in wanted.options)
            new = " ".join(option for option in wanted.options if option not in self.options)
            return f"with {old}, not {new}" if old and new else f"with {old}" if old else f"without {new}"
        if wanted.device and self.device != wanted.device:
            return f"on the {self.device.upper()}, not the {wanted.device.upper()}"
        return ""


class Entry(NamedTuple):
    recipe: Recipe
    frames: str  # a digest of the frames' sizes and times. It is empty if the output must be made again in any case.
    cuts: Sequence[int] = ()  # which of its pairs are cuts, counted from 0. Only a film has several pairs.


class Claim(NamedTuple):
    """A run's intent to write an output."""

    entry: Entry
    replaces: Stamp | None  # the file that was there when the run began
    overwrites: bool  # whether it may also replace a file that another job has put there since

    def fulfilled(self, device: str, cuts: Sequence[int] = ()) -> "Claim":
        """Add what is known only once the output has been computed."""
        return self._replace(entry=Entry(self.entry.recipe._replace(device=device), self.entry.frames, cuts))


def stamp_of(path: str | Path) -> Stamp | None:
    """Return None unless it is an ordinary file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def _key_start(name: str) -> bytes:
    """Return the part of a key that comes before its stamp."""
    return f"[{json.dumps(name)}".encode()


def _key(name: str, stamp: Stamp) -> bytes:
    return b"%s,%d,%d]" % (_key_start(name), *stamp)


@lru_cache(maxsize=256)  # A clip's outputs share a few recipes.
def _recipe(text: bytes) -> Recipe | None:
    try:
        sources, options, device, named_by = json.loads(text)
        return Recipe(tuple(sources), tuple(options), device, named_by)
    except (ValueError, TypeError):
        return None


def _entry(rest_of_line: bytes) -> Entry | None:
    """Return None for a line that was torn."""
    recipe_text, _, made = rest_of_line.partition(b"\t")
    try:
        frames, cuts = json.loads(made.decode())
    except (ValueError, TypeError):
        return None
    return Entry(recipe, frames, cuts) if (recipe := _recipe(recipe_text)) else None


def _file_of(key: bytes) -> tuple[str, Stamp] | None:
    try:
        name, size, nanoseconds = json.loads(key.decode())
        return str(name), (size, nanoseconds)
    except (ValueError, TypeError):
        return None


@contextmanager
def _locked(folder: str | Path) -> Iterator[tuple[BinaryIO, bool]]:
    """Open the record to add to it. Also give whether the file system has locks, which NFS needs for appending."""
    path = os.path.join(folder, NAME)
    while True:
        with open(path, "a+b") as file:
            is_locked = drafts.lock(file)
            # Another run may have compacted it while we waited, and put a new file in its place.
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                yield file, is_locked
                return


def _latest(record: BinaryIO, key: bytes) -> Entry | None:
    """Search from the end, where another run's newest lines are."""
    if not os.fstat(record.fileno()).st_size:
        return None
    with mmap.mmap(record.fileno(), 0, access=mmap.ACCESS_READ) as lines:
        if (start := lines.rfind(b"\n" + key + b"\t")) < 0:
            return None
        lines.seek(start + len(key) + 2)
        return _entry(lines.readline())


def publish(draft: BinaryIO, target: Path, claim: Claim) -> None:
    """Record a finished draft, and give it its name. Raise `ValueError` if another job's output has taken that."""
    # The kernel's own times advance in steps of some milliseconds, so two outputs of one size could share a stamp.
    os.utime(draft.name, ns=(now := time.time_ns(), now))
    made = os.stat(draft.name)
    recipe, frames, cuts = claim.entry
    values = (json.dumps(value, separators=(",", ":")).encode() for value in (recipe, [frames, cuts]))
    line = b"\t".join([_key(target.name, (made.st_size, made.st_mtime_ns)), *values])
    with _locked(target.parent) as (record, _):
        if not claim.overwrites and (found := stamp_of(target)) and found != claim.replaces:
            other = _latest(record, _key(target.name, found))
            if other is None or other.recipe.difference_from(recipe._replace(device="")):
                raise ValueError(f"{target} has been written by another job meanwhile. Give each its own outputs")
        record.write(b"\n" + line)  # The line break comes first, so that a torn line does not spoil the next.
        record.flush()
        drafts.publish(draft, target)


class Record:
    """One folder's record. A line is parsed only when it is asked for, since there may be millions."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path, self._lines = folder, os.path.join(folder, NAME), dict[bytes, bytes]()
        self._stamp_when_read = stamp_of(self._path)
        with suppress(FileNotFoundError, NotADirectoryError), open(self._path, "rb") as file:
            for line in file:
                key, _, rest = line.rstrip(b"\n").partition(b"\t")
                self._lines[key] = rest

    def entry(self, name: str, stamp: Stamp) -> Entry | None:
        """Return the entry of the output with this stamp, or of one that another run has since put in its place."""
        found = _entry(self._lines.get(_key(name, stamp), b""))
        if found is None and stamp_of(self._path) != self._stamp_when_read:
            # Another run has added lines. While we hold the lock, it can neither replace the output nor drop its line.
            with suppress(OSError), _locked(self._folder) as (record, _):
                found = _latest(record, _key(name, stamp_of(os.path.join(self._folder, name)) or stamp))
        return found

    def _is_on_disk(self, key: bytes) -> bool:
        return (file := _file_of(key)) is not None and stamp_of(os.path.join(self._folder, file[0])) == file[1]

    def others(self, known: Iterable[str], matters: Callable[[Recipe], bool]) -> list[str]:
        """Return the names of the outputs on the disk that are not among the `known`, and whose recipe `matters`."""
        known_starts = {_key_start(name) for name in known}
        return [
            file[0]
            for key, rest in self._lines.items()
            if key.rsplit(b",", 2)[0] not in known_starts
            if (recipe := _recipe(rest.partition(b"\t")[0])) and matters(recipe)
            if self._is_on_disk(key) and (file := _file_of(key))
        ]

    def compact(self) -> None:
        """Drop the lines of outputs that are gone, once about half of the lines are such."""
        with suppress(OSError):  # The folder may be read-only, and a longer record is as right as a short one.
            if len(self._lines) < 2 * len(os.listdir(self._folder)):
                return
            with _locked(self._folder) as (_, is_locked):
                if is_locked:
                    latest = Record(self._folder)
                    with drafts.draft_of(Path(self._folder, NAME)) as draft:
                        draft.writelines(
                            b"\n%s\t%s" % line for line in latest._lines.items() if self._is_on_disk(line[0])
                        )
                        draft.flush()
                        os.fsync(draft)
