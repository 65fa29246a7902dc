"""`Flow`: checks a caller's images, and runs the method where they are or where `device` says."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pycudaops.core import memory
from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import CUDA_TYPES, Shape
from pycudaops.core.errors import OutOfMemoryError, arguments_of
from pycudaops.core.hyperparameters import Hyperparameters
from pycudaops.core.plan import Limits
from pycudaops.extend import ArraySpec, Checker
from pycudaops.extend.planner import bytes_needed
from pycudaops.flow.align import MOST_ZOOM
from pycudaops.flow.levels import as_batch
from pycudaops.flow.method import QUALITIES
from pycudaops.flow.pipeline import CompareFrames, DescribeFrame, Estimate, Thumbnail
from pycudaops.flow.turns import TurnSearch
from pycudaops.images.pictures import MAX_PIXELS, colours, pixels_of, require_finite
from pycudaops.runtime.arrays import as_left_on, current_stream, to_host, view
from pycudaops.runtime.arrays.base import ArrayLibrary, Stream
from pycudaops.runtime.device import Device
from pycudaops.runtime.placement import CHOICES, Placement

_MIN_SIDE = 16
_MAX_BATCH = 4096
_HOST_BYTES_PER_PIXEL, _HOST_BYTES_FOR_HINTS = 600, 300_000_000  # as measured
_REMEDY = "Shrink the images, or give fewer at once"


@dataclass(frozen=True, eq=False)
class Motion:
    """Arrays of the images' kind. With a batch, each has it as a first axis."""

    forward: Any
    """float32 (H, W, 2), or (2, H, W) for "CHW": pixel (x, y) of a is at (x + u, y + v) in b."""
    backward: Any
    """The same from b to a, on b's grid."""
    forward_valid: Any
    """bool (H, W): the pixel lands inside the other image, comes back, and has the evidence of those around it."""
    backward_valid: Any
    overlap: Any
    """float32: the share of textured pixels that look alike after warping."""
    cut: Any
    """bool: the overlap is so small that the images are unrelated."""


class _Image(NamedTuple):
    array: Any  # a NumPy array if it is on the host
    shape: Shape
    library: ArrayLibrary


class DescribedFrame(NamedTuple):
    packed: Any  # the result of `DescribeFrame`
    image: _Image  # without its array
    device: Device | None  # where a host image was sent, if anywhere
    stream: Stream | None  # the one that was current, for a library that has such


class _Ops(NamedTuple):
    estimate: Estimate
    describe: DescribeFrame
    compare: CompareFrames
    thumbnail: Thumbnail


@lru_cache(maxsize=256)
def _device_bytes(op: Estimate, searches: bool, limits: Limits) -> int:
    """Give it a copy of the op, since this cache would keep the op's plans and their memory."""
    image, guess = ArraySpec(op.shape, np.float32), ArraySpec(op.flow_shape, np.float64)
    # The guess is counted in any case, and adds little. A search keeps both descriptions, and aligns b as a guess does.
    kept = 2 * DescribeFrame(*astuple(op)).infer(image).nbytes if searches else 0
    return kept + bytes_needed(op, [image, image, guess], limits)


class Flow(Hyperparameters):
    """Finds the motion of every pixel between two images, with no trained weights.

    `quality` is "best" or "fast", and `layout` is "HWC" or "CHW". With `max_scale` or `max_rotation`, zooms up to that
    ratio and turns up to that many degrees are searched first, which waits for the host. With `detect_cuts`, unrelated
    images get zero flow and nothing valid. Host arrays run where `device` says: "gpu", "cpu", or "auto", which says on
    standard error if it takes the CPU. Device arrays run on their own card and stream.
    """

    def __init__(
        self,
        *,
        quality: str = "best",
        layout: str = "HWC",
        max_scale: float = 1,
        max_rotation: float = 0,
        detect_cuts: bool = True,
        device: str = "auto",
    ) -> None:
        check = Checker("Flow")
        self.quality = check.choice("quality", quality, QUALITIES)
        self.layout = check.choice("layout", layout, ("HWC", "CHW"))
        self.max_scale = check.real("max_scale", max_scale)
        self.max_rotation = check.magnitude("max_rotation", max_rotation)
        self.detect_cuts = check.flag("detect_cuts", detect_cuts)
        self.device = check.choice("device", device, CHOICES)
        if not 1 <= max_scale <= MOST_ZOOM:
            raise ValueError(check.complaint("max_scale", max_scale, f"from 1 to {MOST_ZOOM}"))
        self._search = TurnSearch(self.max_rotation, self.max_scale) if max_rotation or max_scale > 1 else None
        self._placement, self._ops_by_shape = Placement("Flow", self.device), BoundedCache[Shape, _Ops](limit=64)

    def estimate(self, a: Any, b: Any, *, guess: Any = None) -> Motion:
        """`a` and `b` have one shape: a grey image, an image with 1 to 4 channels, or a batch of those.

        `guess` is a forward flow to start from, of the result's shape. It is NaN where there is none.
        """
        first = self._checked("a", a)
        second = self._checked("b", b, like=("a", first))
        guessed = None if guess is None else self._checked_guess(guess, first)
        device = self._place(first)
        with self._advising(first):
            guess = guessed and self._sent(guessed, device)
            if self._search:
                results = self._compared(self._described(first, device), self._described(second, device), guess)
            else:
                results = self._ops(first.shape).estimate(self._sent(first, device), self._sent(second, device), guess)
            return self._motion(results, first, device)

    def over(self, frames: Iterable[Any]) -> Iterator[Motion]:
        """Give the motion from each frame to the next. A frame is described once, and may be reused after that."""
        earlier = None
        for number, frame in enumerate(frames):
            later = self._describe(f"frame {number}", frame, like=earlier and ("frame 0", earlier))
            if earlier:
                yield self._motion(self._compare(earlier, later), later.image, later.device)
            earlier = later

    def _describe(self, name: str, frame: Any, like: tuple[str, DescribedFrame] | None = None) -> DescribedFrame:
        """`like` names a frame that this one will be compared with, so the room for the work has been checked."""
        image = self._checked(name, frame, like=like and (like[0], like[1].image))
        device = like[1].device if like else self._place(image)
        with self._advising(image):
            return self._described(image, device)

    def _described(self, image: _Image, device: Device | None) -> DescribedFrame:
        packed = self._ops(image.shape).describe(self._sent(image, device))
        return DescribedFrame(packed, image._replace(array=None), device, current_stream(packed))

    def _compare(self, a: DescribedFrame, b: DescribedFrame) -> tuple[Any, ...]:
        """Return the fields of `Motion`, and leave them on the device, if any. The command fetches only some."""
        with self._advising(a.image):
            return self._compared(a, b)

    def _compared(self, a: DescribedFrame, b: DescribedFrame, guess: Any = None) -> tuple[Any, ...]:
        ops, packs, alignments = self._ops(a.image.shape), (as_left_on(a.stream, a.packed, "a"), b.packed), None
        if self._search and (pixel := ops.thumbnail.pixel):
            device = view(b.packed, "b").traits.device
            first, second = (to_host(ops.thumbnail(pack)) for pack in packs)
            found = self._search.alignments(first, second, pixel, device)
            if found.any():
                alignments = device.upload(found) if device else found
        return tuple(ops.compare(*packs, guess, alignments))

    def _checked_guess(self, given: Any, image: _Image) -> _Image:
        with arguments_of("Flow"):
            found = view(given, "guess")
            shape, dtype, library = found.traits.shape, found.traits.dtype, found.traits.library
            spec = ArraySpec(shape, dtype.newbyteorder("=") if library.on_host else dtype, "guess")
            spec.require_float()
            spec.require_shape(self._ops(image.shape).estimate.flow_shape, origin=ArraySpec(image.shape, dtype, "a"))
            if library.on_host != image.library.on_host:
                raise TypeError("a and guess must both be on the host, or both on a device. Copy one")
            return _Image(np.asarray(found.data, spec.dtype) if library.on_host else given, shape, library)

    def _checked(self, name: str, given: Any, like: tuple[str, _Image] | None = None) -> _Image:
        with arguments_of("Flow"):
            if isinstance(given, Image.Image):
                pixels = pixels_of(given)
                given = np.moveaxis(pixels, -1, 0) if self.layout == "CHW" and pixels.ndim == 3 else pixels
            found = view(given, name)
            shape, dtype, library = found.traits.shape, found.traits.dtype, found.traits.library
            if dtype.name not in CUDA_TYPES:
                raise TypeError(f"{name} has type {dtype}, but must hold integers or real numbers of up to 64 bits")
            if like and shape != like[1].shape:
                raise ValueError(
                    f"{name} has shape {shape}, but must have that of {like[0]}, {like[1].shape}. Resize or crop one"
                )
            if like and library.on_host != like[1].library.on_host:
                raise TypeError(f"{like[0]} and {name} must both be on the host, or both on a device. Copy one")
            self._check_shape(name, shape)
            if not library.on_host:
                return _Image(given, shape, library)
            array = np.asarray(found.data, dtype if dtype.isnative else dtype.newbyteorder("="))
            channel_axis = -3 if self.layout == "CHW" else -1
            require_finite(name, array if array.ndim == 2 else colours(np.moveaxis(array, channel_axis, -1)))
            return _Image(array, shape, library)

    def _check_shape(self, name: str, shape: Shape) -> None:
        planar, axes = self.layout == "CHW", ", ".join(self.layout)
        if not 2 <= len(shape) <= 4:
            raise ValueError(f"{name} has shape {shape}, but must be (H, W), ({axes}) or (N, {axes})")
        count, rows, columns, channels = as_batch(shape, planar)
        if not 1 <= channels <= 4:
            other = "HWC" if planar else "CHW"
            remedy = (
                f'Give layout="{other}"'
                if 1 <= as_batch(shape, not planar)[3] <= 4
                else "A grey batch needs a channel axis"
            )
            raise ValueError(
                f'{name} has shape {shape}, but must have 1 to 4 channels in the layout "{self.layout}". {remedy}'
            )
        if min(rows, columns) < _MIN_SIDE:
            raise ValueError(
                f"{name} is {columns} x {rows}, but must be at least {_MIN_SIDE} a side. Enlarge or pad it"
            )
        if rows * columns > MAX_PIXELS:
            raise ValueError(f"{name} is {columns} x {rows}, but must have at most 100 megapixels. Shrink or crop it")
        if count > _MAX_BATCH:
            raise ValueError(f"{name} has {count} images, but must have at most {_MAX_BATCH}. Give fewer at once")

    def _ops(self, shape: Shape) -> _Ops:
        """An operator keeps its plans, so it is kept too."""
        if (ops := self._ops_by_shape.get(shape)) is None:
            settings = shape, self.layout == "CHW", self.quality, self.detect_cuts
            ops = _Ops(Estimate(*settings), DescribeFrame(*settings), CompareFrames(*settings), Thumbnail(*settings))
            self._ops_by_shape.keep(shape, ops)
        return ops

    def _place(self, image: _Image) -> Device | None:
        """Return the device that host images are to be sent to, if any, once it is known that they fit."""
        if not image.library.on_host:
            return None
        if device := self._placement.device():
            op = replace(self._ops(image.shape).estimate)
            needed, free = _device_bytes(op, self._search is not None, device.limits), device.free_bytes()
        else:
            pixels = prod(as_batch(image.shape, self.layout == "CHW")[:3])
            needed, free = _HOST_BYTES_PER_PIXEL * pixels + _HOST_BYTES_FOR_HINTS, memory.available_bytes()
        if needed > free:
            kind = "GPU memory" if device else "memory"
            raise OutOfMemoryError(
                f"Flow: this needs {needed / 1e9:,.1f} GB of {kind}, but {free / 1e9:,.1f} GB is free. {_REMEDY}"
            )
        self._placement.announce()
        return device

    @contextmanager
    def _advising(self, image: _Image) -> Iterator[None]:
        """Only a library's own pool knows whether device images fit. All is allocated before anything is launched."""
        try:
            with arguments_of("Flow"):
                yield
        except OutOfMemoryError as error:
            error.args = (f"{error}. Flow: images of shape {image.shape} need more memory. {_REMEDY}",)
            raise

    def _sent(self, image: _Image, device: Device | None) -> Any:
        return device.upload(image.array) if device else image.array

    def _motion(self, results: Iterable[Any], image: _Image, device: Device | None) -> Motion:
        if not image.library.on_host:
            return Motion(*results)
        arrays = []
        for result in map(device.download, results) if device else results:
            arrays.append(image.library.empty(result.shape, result.dtype))
            view(arrays[-1], "the result").data[...] = result
        return Motion(*arrays)
