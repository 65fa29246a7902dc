"""Flow between files: what is computed for a pair of frames, and how each product is written."""

import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pycudaops.core.elements import Array
from pycudaops.files import flow_formats, outputs
from pycudaops.files.clips import read_pairs
from pycudaops.files.frames import Frame
from pycudaops.flow.colour import COLOUR, largest_motion, wheel
from pycudaops.flow.estimator import Flow, Motion
from pycudaops.images import pictures
from pycudaops.jobs.batch import Outcome
from pycudaops.layers.warp import Warp

_MASK_SUFFIXES, _PICTURE_SUFFIXES = (".png", ".pgm"), (".png", ".jpg", ".jpeg", ".ppm")

SUFFIXES = {
    "forward": tuple(flow_formats.FORMATS),
    "backward": tuple(flow_formats.FORMATS),
    "forward_valid": _MASK_SUFFIXES,
    "backward_valid": _MASK_SUFFIXES,
    "picture": _PICTURE_SUFFIXES,
    "warped": _PICTURE_SUFFIXES,
}
"""The products of a pair, and the formats of each."""

_SIDES_TO_FULL_COLOUR = 50  # In a clip, a motion of the longer side divided by this has full colour.
_SAVING = {"compress_level": 1, "quality": 95}  # Each of Pillow's formats takes the one that it knows.
_WARP = Warp(layout="NHWC")


class FramePair(NamedTuple):
    a: Frame
    b: Frame
    outputs: Sequence[tuple[str, Path]] = ()  # each with its product

    @property
    def number(self) -> int:
        return self.a.number

    def absolute(self) -> "FramePair":
        """A cluster's workers have working folders of their own."""
        a, b = (frame._replace(path=frame.path.absolute()) for frame in (self.a, self.b))
        return FramePair(a, b, [(product, path.absolute()) for product, path in self.outputs])


def _as_batch_of_rgb(image: Array) -> Array:
    """One folder may hold grey frames, colour frames and ones with alpha."""
    colours = pictures.colours(np.atleast_3d(image))
    return (colours if colours.shape[2] == 3 else colours.repeat(3, axis=2))[None]


def _wait_for(pair: FramePair, readings: tuple[Future[Array], Future[Array]]) -> tuple[Array, Array]:
    a, b = (reading.result() for reading in readings)
    if a.shape[:2] != b.shape[:2]:
        size_a, size_b = (f"{image.shape[1]} x {image.shape[0]}" for image in (a, b))
        raise ValueError(f"{pair.a} is {size_a} and {pair.b} is {size_b}, but they must have one size. Resize one")
    return _as_batch_of_rgb(a), _as_batch_of_rgb(b)


def _levels(frame: Array) -> Array:
    """Return float32 on the scale of 0 to 255."""
    if frame.dtype == np.uint8:
        return frame.astype(np.float32)
    return pictures.prepare("Flow", "b", frame[0]).levels[None]


def _encode(product: str, array: Array, path: Path, warn: Callable[[str], None]) -> outputs.Content:
    if product in ("forward", "backward"):
        return flow_formats.format_of(path).encode(array, lambda text: warn(f"{path}: {text}"))
    if array.dtype != np.uint8:
        array = array * np.uint8(255) if array.dtype == bool else array.round().clip(0, 255).astype(np.uint8)
    Image.fromarray(array).save(buffer := io.BytesIO(), Image.registered_extensions()[path.suffix.lower()], **_SAVING)
    return buffer.getvalue()


@dataclass(frozen=True)
class FlowJob:
    """A `batch.Job`. Only the products that are wanted leave the device."""

    flow: Flow
    picture_scale: float | None = None
    is_clip: bool = True  # Without `picture_scale`, a clip's pictures share one scale, and a lone pair's fits its flow.
    is_filmed: bool = False

    def read(self, pairs: Sequence[FramePair], pool: Executor) -> Iterator[Callable[[], tuple[Array, Array]]]:
        for pair, readings in zip(pairs, read_pairs([(pair.a, pair.b) for pair in pairs], pool), strict=True):
            yield partial(_wait_for, pair, readings)

    def compute(self, pair: FramePair, frames: tuple[Array, Array], also: Sequence[str] = ()) -> dict[str, Array]:
        """Return the products that `pair` has outputs for, those in `also`, and "cut"."""
        results, _, device = self.flow._estimate(*frames, names=(str(pair.a), str(pair.b)))
        send, fetch = (device.upload, device.download) if device else (np.asarray, np.asarray)
        motion = Motion(*results)

        def make(product: str) -> Any:
            if product == "picture":
                scale = self.picture_scale or max(frames[0].shape[1:3]) / _SIDES_TO_FULL_COLOUR
                if not (self.picture_scale or self.is_clip):
                    scale = max(largest_motion(fetch(motion.forward)), 1)
                return COLOUR(motion.forward, send(wheel()), scale=scale)
            if product == "warped":
                return _WARP.fprop(send(_levels(frames[1])), motion.forward, inference=True)
            return getattr(motion, product)

        wanted = {"cut", *also, *(product for product, _ in pair.outputs), *["picture"] * self.is_filmed}
        return {product: fetch(make(product))[0] for product in sorted(wanted)}

    def write(self, pair: FramePair, products: dict[str, Array]) -> Outcome:
        warnings: list[str] = []
        outputs.write({path: _encode(kind, products[kind], path, warnings.append) for kind, path in pair.outputs})
        outcome = Outcome(pair.number, warnings=warnings, is_cut=self.flow.detect_cuts and bool(products["cut"]))
        if not self.is_filmed:
            return outcome
        from pycudaops.files import film

        return outcome._replace(picture=film.prepare(products["picture"]))
