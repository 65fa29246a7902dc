"""Matching between files, with outputs that appear whole or not at all."""

import io
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pycudaops.core.drafts import draft_beside
from pycudaops.core.elements import Array
from pycudaops.files import picture
from pycudaops.files.images import read_image
from pycudaops.matching import images
from pycudaops.matching.interpolation import interpolate
from pycudaops.matching.matcher import Matcher


@dataclass
class Matched:
    a: Array
    b: Array
    matches: Array  # For .npz, with the code of each one's run as a sixth column.
    downscale: int
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def flow(self) -> Array:
        flow, warning = interpolate(self.matches, self.a, self.downscale)
        if warning and not self.warnings:
            self.warnings.append(warning)
        return flow


class Images(NamedTuple):
    a: Array
    b: Array
    names: tuple[str, str]
    blank: list[str]  # the names of those that have one colour

    def match(self, matcher: Matcher) -> Matched:
        matches = matcher._match(self.a, self.b, names=self.names)
        if not self.blank:
            return Matched(self.a, self.b, matches, matcher.downscale)
        warning = f"{self.blank[0]} is blank, so there are no matches and the flow is zero"
        return Matched(self.a, self.b, matches[:0], matcher.downscale, [warning])


def as_text(matches: Array) -> str:
    """Return DeepMatching's format, whose coordinates count from a picture's corner."""
    fields = np.empty((len(matches), 5), object)
    fields[:, :4], fields[:, 4] = np.rint(matches[:, :4] + 0.5).astype(int), matches[:, 4]
    return "%d %d %d %d %.6g 0\n" * len(matches) % tuple(fields.flat)


def _npz(matched: Matched) -> bytes:
    np.savez(buffer := io.BytesIO(), corres=matched.matches)
    return buffer.getvalue()


def _png(matched: Matched) -> bytes:
    picture.draw(matched.a, matched.b, matched.matches, matched.flow, matched.downscale).save(
        buffer := io.BytesIO(), "PNG"
    )
    return buffer.getvalue()


_ENCODERS: dict[str, Callable[[Matched], bytes]] = {
    ".txt": lambda matched: as_text(matched.matches).encode(),
    ".npz": _npz,
    ".flo": lambda matched: struct.pack("<4s2i", b"PIEH", *matched.flow.shape[1::-1]) + matched.flow.tobytes(),
    ".png": _png,
}


class Output(NamedTuple):
    path: Path
    format: str  # as a suffix

    @classmethod
    def by_suffix(cls, path: Path) -> "Output":
        if path.suffix.lower() not in _ENCODERS:
            raise ValueError(f"{path} must end in one of {', '.join(_ENCODERS)}")
        return cls(path, path.suffix.lower())


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device, such as /dev/null, which must be written to and never replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _check_output(path: Path, inputs: Sequence[Path]) -> None:
    if _is_stream(path):
        return
    target = os.path.realpath(path)
    if os.path.isdir(target) or not (os.path.isdir(folder := os.path.dirname(target)) and os.access(folder, os.W_OK)):
        raise ValueError(f"{path} cannot be written. Name a file in a folder that exists and that you may write to")
    if target in map(os.path.realpath, inputs):
        raise ValueError(f"{path} is one of the images. Choose another name for the output")


def read_pair(a: Path, b: Path, outputs: Sequence[Output]) -> Images:
    """Check that the outputs can be written, and read the images. A bad file raises a one-line `ValueError`."""
    for output in outputs:
        _check_output(output.path, (a, b))
    pair, names = (read_image(a), read_image(b)), (str(a), str(b))
    return Images(*pair, names, [name for name, image in zip(names, pair, strict=True) if images.is_blank(image)])


def save(outputs: Sequence[Output], matched: Matched) -> Matched:
    """Write each output, and return `matched`. None takes its name until all are whole and on the disk."""
    contents = {path: _ENCODERS[kind](matched) for path, kind in outputs}
    try:
        with ExitStack() as cleanup:
            drafts = {}
            for path, content in contents.items():
                if _is_stream(path):
                    path.write_bytes(content)
                    continue
                drafts[path] = cleanup.enter_context(draft_beside(Path(os.path.realpath(path))))
                drafts[path].write_bytes(content)
                with drafts[path].open("ab") as file:
                    os.fsync(file)
            for path, draft in drafts.items():
                draft.replace(os.path.realpath(path))
    except OSError as error:
        raise ValueError(f"{path} cannot be written ({error.strerror}). Make room, or choose another") from None
    return matched


def match_files(matcher: Matcher, a: Path, b: Path, outputs: Sequence[Output]) -> Matched:
    return save(outputs, read_pair(a, b, outputs).match(matcher))
