"""Names every output of a run of flow, and refuses clashes among them before any work."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from pycudaops.files import outputs
from pycudaops.files.folders import is_frame_name
from pycudaops.files.frames import Frame
from pycudaops.files.patterns import Pattern
from pycudaops.jobs.flow_job import SUFFIXES, FramePair, ProductFile

FILM_SUFFIX = ".mp4"

Wanted = Sequence[tuple[str, Pattern]]
"""Products, each with the pattern of its files."""


def is_film(product: str, pattern: Pattern) -> bool:
    return product == "picture" and pattern.suffix == FILM_SUFFIX


def name_outputs(frames: Sequence[tuple[Frame, Frame]], wanted: Wanted, is_clip: bool) -> list[FramePair]:
    varying = {"a", "b"} if frames[0][0].reader else {"a", "b", "name"}
    for product, pattern in wanted:
        if pattern.suffix not in SUFFIXES[product]:
            suffixes = [*SUFFIXES[product], *[FILM_SUFFIX] * (is_clip and product == "picture")]
            raise ValueError(f"{pattern} must end in one of {', '.join(suffixes)}")
        if is_clip and not pattern.placeholders & varying:
            raise ValueError(f"{pattern} would name every pair's file alike. Put {{a}} in it, for the frame's number")
    return [
        FramePair(
            a, b, [ProductFile(product, pattern.fill(a.number, b.number, a.path.stem)) for product, pattern in wanted]
        )
        for a, b in frames
    ]


def name_film(pattern: Pattern, source: Path) -> Path:
    if pattern.placeholders - {"name"}:
        raise ValueError(f"{pattern} is one film of all the pairs, so its name cannot hold {{a}} or {{b}}")
    if outputs.is_stream(path := pattern.fill(0, 0, name=Path(os.path.abspath(source)).stem)):
        raise ValueError(f"{path} is a pipe or a device, but a film's start is written last. Name a file")
    return path


def refuse_clashes(paths: Iterable[Path], inputs: Iterable[Path], folder: Path | None = None) -> None:
    """`folder` is the clip, if it is one."""
    real_path = outputs.real_path_finder()
    read, written = set(map(real_path, inputs)), set[str]()
    frames_folder = folder and os.path.realpath(folder)
    for path in paths:
        if (target := real_path(path)) in read:
            raise ValueError(f"{path} is both an input and an output. Choose another name for the output")
        if target in written:
            raise ValueError(f"two outputs are named {path}. Give each its own name")
        if frames_folder and os.path.dirname(target) == frames_folder and is_frame_name(os.path.basename(target)):
            raise ValueError(f"{path} would be taken for a frame of {folder} next time. Write it to another folder")
        written.add(target)


def make_room(paths: Iterable[Path]) -> None:
    """Make the missing folders, and refuse an output that cannot be written."""
    folders = set[str]()
    for path in paths:
        if (folder := os.path.dirname(path)) not in folders:
            outputs.make_folders([path])
        if folder not in folders or os.path.lexists(path):  # One new file speaks for the others in its folder.
            outputs.check(path)
        folders.add(folder)
