"""Decides, for each output that a run names, whether it is kept, made or refused, and checks them all afterwards."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pycudaops
from pycudaops.core.drafts import remove_abandoned
from pycudaops.files import outputs, records
from pycudaops.files.records import Claim, Entry, Recipe, Record, Stamp, stamp_of
from pycudaops.files.refusals import unreadable

FRAME_RANGE = "--frames"


def _read(folder: str) -> Record:
    try:
        return Record(folder)
    except OSError as error:
        raise unreadable(os.path.join(folder, records.NAME), error.strerror) from None


def _difference(found: Entry, wanted: Entry) -> str:
    """A film's --frames does not count if it chooses the same frames, as `1:10` and `1:` do in a clip of ten."""
    recipes = [found.recipe, wanted.recipe]
    if found.frames == wanted.frames and found.recipe.options != wanted.recipe.options:
        recipes = [
            recipe._replace(options=tuple(each for each in recipe.options if not each.startswith(FRAME_RANGE)))
            for recipe in recipes
        ]
    return recipes[0].difference_from(recipes[1])


class Audit(NamedTuple):
    changed: list[str]  # inputs that have changed during the run, and outputs that are not what it should have left
    unnamed: list[str]  # earlier outputs of the same source, pattern or list, which this run does not name


class Making(NamedTuple):
    """A `Recipe` as the run has it, before it is known in which folder the output is and on which device it is made."""

    sources: tuple[Path, ...]
    options: tuple[str, ...]
    named_by: str


class Ledger:
    """One run's outputs. Set `device`, as in a `Recipe`, before entering any.

    `revision` is that of the method which computes them.
    """

    def __init__(self, overwrite: bool, revision: int) -> None:
        self._overwrite, self.device = overwrite, ""
        self._version = pycudaops.__version__ + (f"+{revision}" if revision else "")
        self._real_path, self._record = outputs.real_path_finder(), cache(_read)
        self._inputs: dict[str, Stamp | None] = {}
        self._named = defaultdict[str, dict[str, Entry]](dict)  # by folder and name
        self._recipes = defaultdict[Making, dict[str, Recipe]](dict)  # by folder

    def stamp(self, path: Path) -> Stamp | None:
        """Return what an input was when it was first asked about. That must be before it is read."""
        if (name := str(path)) not in self._inputs:
            self._inputs[name] = stamp_of(name)
        return self._inputs[name]

    def digest(self, frames: Iterable[tuple[Path, int]]) -> str:
        """Return an `Entry.frames`, for files that each come with a frame's number in them.

        Another release or revision may compute another result, so its outputs are made again too.
        """
        digest = hashlib.sha256(self._version.encode())
        for path, number in frames:
            if (stamp := self.stamp(path)) is None:  # It is missing, or a pipe, which may hold anything next time.
                return ""
            digest.update(b"%s/%d/%d/%d/" % (os.fsencode(path.name), number, *stamp))
        return digest.hexdigest()[:16]

    def enter(self, path: Path, making: Making, frames: str) -> Entry | Claim:
        """Return the entry of an output that is kept, or else the claim to make it. Refuse another job's output."""
        folder, name = os.path.split(target := self._real_path(path))
        if (recipe := self._recipes[making].get(folder)) is None:
            relative = tuple(os.path.relpath(self._real_path(source), folder) for source in making.sources)
            recipe = self._recipes[making][folder] = Recipe(relative, making.options, self.device, making.named_by)
        wanted = Entry(recipe, frames)
        if (stamp := stamp_of(target)) or not os.path.exists(target):  # A pipe or a device has no record.
            self._named[folder][name] = wanted
        if stamp and not self._overwrite:
            remedy = "Give --overwrite to replace it, or name another output"
            if (found := self._record(folder).entry(name, stamp)) is None:
                raise ValueError(f"{path} exists, with no record of what it was made from. {remedy}")
            if difference := _difference(found, wanted):
                raise ValueError(f"{path} was made {difference}. {remedy}")
            if frames and found.frames == frames:
                return found
        return Claim(wanted, replaces=stamp, overwrites=self._overwrite)

    def close(self, other_folders: Iterable[str] = (), chooses_frames: bool = False) -> Audit:
        """Check every input and output again, and tidy the folders.

        Outputs that the run no longer names are looked for beside the named ones, and in `other_folders`. If the run
        `chooses_frames`, this job's outputs for the other frames are as they should be.
        """
        self._record.cache_clear()
        audit = Audit(changed=[name for name, stamp in self._inputs.items() if stamp_of(name) != stamp], unnamed=[])
        sources = {tuple(map(self._real_path, job.sources)) for job in self._recipes}
        namers, options = {job.named_by for job in self._recipes}, {job.options for job in self._recipes}

        def is_left_over(folder: str, recipe: Recipe) -> bool:
            is_same_source = tuple(os.path.normpath(os.path.join(folder, each)) for each in recipe.sources) in sources
            if is_same_source and chooses_frames and recipe.options in options:
                return False
            return is_same_source or recipe.named_by in namers

        for folder in sorted({*self._named, *map(os.path.realpath, other_folders)}):
            named = self._named.get(folder, {})
            # This lists the folder, which also makes an NFS client see what a cluster's workers have written there.
            remove_abandoned(folder, names=[*named, records.NAME])
            record = _read(folder)
            for name, wanted in named.items():
                stamp = stamp_of(path := os.path.join(folder, name))
                found = record.entry(name, stamp) if stamp else None
                if found is None or found.frames != wanted.frames or _difference(found, wanted):
                    audit.changed.append(path)
            left_over = record.others(known=named, matters=cache(partial(is_left_over, folder)))
            # The record has them in the order in which threads happened to finish.
            audit.unnamed.extend(os.path.join(folder, name) for name in sorted(left_over))
            record.compact()
        return audit
