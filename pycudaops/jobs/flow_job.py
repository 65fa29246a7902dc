"""Flow between files: what is computed for a pair of frames, and how each product is written."""

import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pycudaops.core.elements import Array
from pycudaops.files import flow_formats, outputs
from pycudaops.files.clips import read_frames
from pycudaops.files.frames import Frame
from pycudaops.files.records import Claim
from pycudaops.flow.colour import COLOUR, largest_motion, wheel
from pycudaops.flow.estimator import DescribedFrame, Flow, Motion
from pycudaops.images import pictures
from pycudaops.jobs import devices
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

_OPTION_NAMES = {
    "forward": "flow -o",
    "backward": "flow --backward",
    "forward_valid": "flow --valid",
    "backward_valid": "flow --backward-valid",
    "picture": "flow --picture",
    "warped": "flow --warped",
}

_FLOWS = ("forward", "backward")
_LONGEST_SHARED_STEP = 16
_SIDES_TO_FULL_COLOUR = 50  # In a clip, a motion of the longer side divided by this has full colour.
_SAVING = {"compress_level": 1, "quality": 95}  # Each of Pillow's formats takes the one that it knows.
_WARP = Warp(layout="NHWC")


class ProductFile(NamedTuple):
    product: str
    path: Path
    claim: Claim | None = None  # Only a clip's outputs go on the record.


class FramePair(NamedTuple):
    a: Frame
    b: Frame
    outputs: Sequence[ProductFile] = ()
    fault: str = ""  # why it has no flow, if that is known before its frames are read

    @property
    def number(self) -> int:
        return self.a.number

    def absolute(self) -> "FramePair":
        """A cluster's workers have working folders of their own."""
        a, b = (frame._replace(path=frame.path.absolute()) for frame in (self.a, self.b))
        return self._replace(a=a, b=b, outputs=[each._replace(path=each.path.absolute()) for each in self.outputs])


@dataclass
class LoadedFrame:
    """What the two pairs that have a frame share, so that it is read, uploaded and described once."""

    reading: Future[Array]
    described: DescribedFrame | None = None

    @cached_property
    def pixels(self) -> Array:
        """A batch of one RGB image. One folder may hold grey frames, colour frames and ones with alpha."""
        colours = pictures.colours(np.atleast_3d(self.reading.result()))
        return (colours if colours.shape[2] == 3 else colours.repeat(3, axis=2))[None]


_Loaded = tuple[LoadedFrame, LoadedFrame]


def _load(pairs: Sequence[FramePair], pool: Executor) -> Iterator[_Loaded]:
    """A frame that two pairs share is loaded once, unless too many frames would be held until its second use."""
    if pairs and pairs[0].b.number - pairs[0].a.number > _LONGEST_SHARED_STEP:
        firsts, seconds = [pair.a for pair in pairs], [pair.b for pair in pairs]
        yield from zip(*(map(LoadedFrame, read_frames(side, pool)) for side in (firsts, seconds)), strict=True)
        return
    by_number = {frame.number: frame for pair in pairs for frame in (pair.a, pair.b)}
    numbers = sorted(by_number)
    unread = zip(numbers, read_frames([by_number[number] for number in numbers], pool), strict=True)
    held: dict[int, LoadedFrame] = {}
    for pair in pairs:
        while pair.b.number not in held:
            number, reading = next(unread)
            held[number] = LoadedFrame(reading)
        yield held[pair.a.number], held[pair.b.number]
        held = {number: loaded for number, loaded in held.items() if number > pair.a.number}


def _wait_for(pair: FramePair, loaded: _Loaded | None) -> _Loaded:
    if loaded is None:
        raise ValueError(pair.fault)
    size_a, size_b = (f"{frame.pixels.shape[2]} x {frame.pixels.shape[1]}" for frame in loaded)
    if size_a != size_b:
        raise ValueError(f"{pair.a} is {size_a} and {pair.b} is {size_b}, but they must have one size. Resize one")
    return loaded


@lru_cache(maxsize=1)
def _sent_wheel(send: Callable[[Array], Any]) -> Any:
    """An upload waits for all that the card has been given, so this one is made only once."""
    return send(wheel())


def _levels(frame: Array) -> Array:
    """Return it on the scale of 0 to 255."""
    return frame if frame.dtype == np.uint8 else pictures.prepare("Flow", "b", frame[0]).levels[None]


def _encode(product: str, array: Array, path: Path) -> outputs.Content:
    if product in _FLOWS:
        return flow_formats.format_of(path).encode(array)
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

    def options_of(self, product: str) -> tuple[str, ...]:
        """Return the options that change a product's content, for its record."""
        options = [_OPTION_NAMES[product], f"--quality {self.flow.quality}"]
        if self.flow.max_scale > 1:
            options.append(f"--max-scale {self.flow.max_scale}")
        if self.flow.max_rotation:
            options.append(f"--max-rotation {self.flow.max_rotation}")
        if not self.flow.detect_cuts:
            options.append("--no-cuts")
        if product == "picture" and self.picture_scale:
            options.append(f"--picture-scale {self.picture_scale!r}")
        return tuple(options)

    def read(self, pairs: Sequence[FramePair], pool: Executor) -> Iterator[Callable[[], _Loaded]]:
        loading = _load([pair for pair in pairs if not pair.fault], pool)
        return (partial(_wait_for, pair, None if pair.fault else next(loading)) for pair in pairs)

    def compute(self, pair: FramePair, loaded: _Loaded, also: Sequence[str] = ()) -> Callable[[], dict[str, Array]]:
        """Queue the work on the products that `pair` has outputs for, those in `also`, and "cut".

        Return a function that fetches them. A writer's thread calls it, so this one can go on to the next pair while
        the card works.
        """
        a, b = loaded
        a.described = a.described or self.flow._describe(str(pair.a), a.pixels)
        b.described = b.described or self.flow._describe(str(pair.b), b.pixels, like=(str(pair.a), a.described))
        motion, device = Motion(*self.flow._compare(a.described, b.described)), a.described.device
        send, fetch = (device.upload, device.download) if device else (np.asarray, np.asarray)

        def make(product: str) -> Any:
            if product == "picture":
                scale = self.picture_scale or max(a.pixels.shape[1:3]) / _SIDES_TO_FULL_COLOUR
                if not (self.picture_scale or self.is_clip):
                    scale = max(largest_motion(fetch(motion.forward)), 1)
                return COLOUR(motion.forward, _sent_wheel(send), scale=scale)
            if product == "warped":
                return _WARP.fprop(send(_levels(b.pixels)), motion.forward, inference=True)
            return getattr(motion, product)

        wanted = {"cut", *also, *(each.product for each in pair.outputs), *["picture"] * self.is_filmed}
        queued = {product: make(product) for product in sorted(wanted)}
        fetch_later = device.downloader() if device else np.asarray
        return lambda: {product: fetch_later(queued.pop(product))[0] for product in list(queued)}

    def write(self, pair: FramePair, fetch: Callable[[], dict[str, Array]]) -> Outcome:
        products = fetch()
        if is_cut := self.flow.detect_cuts and bool(products["cut"]):
            # `Flow` gives zeros, which a file without its mask would pass off as known. The pictures become black.
            products = {name: np.full_like(array, np.nan if name in _FLOWS else 0) for name, array in products.items()}
        device, cuts = devices.resolved(self.flow.device), [0] if is_cut else []
        outputs.write(
            {path: _encode(product, products[product], path) for product, path, _ in pair.outputs},
            claims={path: claim.fulfilled(device, cuts) for _, path, claim in pair.outputs if claim},
        )
        outcome = Outcome(pair.number, is_cut=is_cut)
        if not self.is_filmed:
            return outcome
        from pycudaops.files import film

        return outcome._replace(picture=film.prepare(products["picture"]))
