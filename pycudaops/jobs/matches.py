"""Matching between files, and the formats of its outputs."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pycudaops.core.elements import Array
from pycudaops.files import flow_formats, outputs
from pycudaops.files.images import read_image
from pycudaops.files.outputs import STANDARD_STREAM
from pycudaops.files.records import Claim
from pycudaops.images import pictures
from pycudaops.jobs import match_picture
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


class ImagePair(NamedTuple):
    a: Array
    b: Array
    names: tuple[str, str]

    def match(self, matcher: Matcher) -> Matched:
        matches = matcher._match(self.a, self.b, names=self.names)
        blank = (name for name, image in zip(self.names, (self.a, self.b), strict=True) if pictures.is_blank(image))
        warnings = [f"{name} is blank, so there are no matches and the flow is unknown" for name in islice(blank, 1)]
        return Matched(self.a, self.b, matches, matcher.downscale_for(self.a, self.b), warnings)

    def match_resized(self, matcher: Matcher, size: tuple[int, int]) -> Matched:
        """Match both at a width and height, and give coordinates in the originals."""
        pair, resized = (self.a, self.b), []
        for name, image in zip(self.names, pair, strict=True):
            grey = Image.fromarray(pictures.grey(pictures.prepare("Matcher", name, image).levels))
            resized.append(np.asarray(grey.resize(size, Image.Resampling.BICUBIC)))
        matched = ImagePair(resized[0], resized[1], self.names).match(matcher)
        ratios = np.concatenate([np.divide(image.shape[1::-1], size) for image in pair])
        matched.matches[:, :4] = (matched.matches[:, :4] + 0.5) * ratios - 0.5
        return replace(matched, a=self.a, b=self.b)


def as_text(matches: Array) -> str:
    """Return DeepMatching's format, whose coordinates count from a picture's corner."""
    fields = np.empty((len(matches), 5), object)
    fields[:, :4], fields[:, 4] = np.rint(matches[:, :4] + 0.5).astype(int), matches[:, 4]
    return "%d %d %d %d %.6g 0\n" * len(matches) % tuple(fields.flat)


def _npz(matched: Matched) -> bytes:
    np.savez(buffer := io.BytesIO(), corres=np.ascontiguousarray(matched.matches))
    return buffer.getvalue()


def _png(matched: Matched) -> bytes:
    match_picture.draw(matched.a, matched.b, matched.matches, matched.flow, matched.downscale).save(
        buffer := io.BytesIO(), "PNG"
    )
    return buffer.getvalue()


_ENCODERS: dict[str, Callable[[Matched], outputs.Content]] = {
    ".txt": lambda matched: as_text(matched.matches).encode(),
    ".npz": _npz,
    ".flo": lambda matched: flow_formats.FORMATS[".flo"].encode(matched.flow),
    ".png": _png,
}


class Output(NamedTuple):
    path: Path
    format: str  # as a suffix

    @classmethod
    def by_suffix(cls, path: Path) -> "Output":
        if path == STANDARD_STREAM:
            return STANDARD_OUTPUT
        return cls(path, outputs.known_suffix(path, _ENCODERS))


STANDARD_OUTPUT = Output(STANDARD_STREAM, ".txt")


def read_pair(a: Path, b: Path, targets: Sequence[Output], upright: bool = True) -> ImagePair:
    """Check that the outputs can be written, and read the images. A bad file raises a one-line `ValueError`."""
    for target in targets:
        outputs.check(target.path, inputs=(a, b))
    return ImagePair(read_image(a, upright), read_image(b, upright), (str(a), str(b)))


def save(targets: Sequence[Output], matched: Matched, claims: Mapping[Path, Claim] | None = None) -> Matched:
    outputs.write({path: _ENCODERS[kind](matched) for path, kind in targets}, claims)
    return matched
