"""Takes a caller's images, of any type and range, to the pixels of a pyramid."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.source import Source
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.flow import grid
from pycudaops.images import brightness
from pycudaops.images.pictures import colours


def as_batch(shape: Shape, planar: bool) -> Shape:
    """Return (images, rows, columns, channels), for a grey image, one with channels, or a batch of those."""
    if len(shape) == 2:
        return 1, *shape, 1
    *batch, first, second, third = shape
    return batch[0] if batch else 1, *((second, third, first) if planar else (first, second, third))


@dataclass(frozen=True)
class _Reading(Op):
    """With `planar`, channels come before rows. NaN and the infinities count as 0."""

    planar: bool

    def _stored(self, images: Array) -> Array:
        moved = np.moveaxis(images, -3, -1) if self.planar and images.ndim > 2 else images
        return colours(moved.reshape(as_batch(images.shape, self.planar)))

    def _colours(self, images: Array) -> Array:
        values = self._stored(images)
        return values if values.dtype.kind in "biu" else np.where(np.isfinite(values), values, values.dtype.type(0))

    def _layout(self, images: Buffer) -> dict[str, int]:
        _, rows, columns, channels = as_batch(images.shape, self.planar)
        return {
            "image_stride": rows * columns * channels,
            "channel_stride": rows * columns if self.planar else 1,
            "pixel_stride": 1 if self.planar else channels,
            "colours": 3 if channels >= 3 else 1,
        }

    def _source(self, p: Planner, images: Buffer) -> Source:
        macros = {"ELEMENT": images.dtype, "SAMPLES": brightness.SAMPLES, "WHITE": brightness.WHITE}
        return grid.source(p, "levels", macros)


@dataclass(frozen=True)
class MeasureBrightness(_Reading):
    """Gives each image's `brightness.Brightness`."""

    def infer(self, images: ArraySpec) -> ArraySpec:
        return ArraySpec((as_batch(images.shape, self.planar)[0], 4), np.float64)

    def reference(self, images: Array) -> Array:
        return np.array(list(map(brightness.brightness_of, self._colours(images))), np.float64)

    def plan(self, p: Planner, images: Buffer, out: Buffer) -> None:
        count, rows, columns, _ = as_batch(images.shape, self.planar)
        rule: dict[str, Any] = {
            "whites": brightness.whites_of(images.dtype),
            "overshoot": brightness.OVERSHOOT,
            "enough": brightness.ENOUGH,
            "fill": brightness.FILL,
            "most_gain": brightness.MOST_GAIN,
            "noise": brightness.NOISE,
            "finest_gain": brightness.FINEST_GAIN,
            "tail": brightness.TAIL,
            "dense_samples": brightness.DENSE_SAMPLES,
            "golden_step": brightness.GOLDEN_STEP,
            "is_integer": images.dtype.kind in "iu",
        }
        p.launch(
            self._source(p, images),
            "measure_brightness",
            grid=count,
            block=brightness.SAMPLES // 2,
            images=images,
            out=out,
            pixels=rows * columns,
            layout=self._layout(images),
            rule=rule,
        )


@dataclass(frozen=True)
class ToLevels(_Reading):
    """Gives the pixels, and whether each is known, which it is if its colours are finite."""

    results = ("out", "known")

    def infer(self, images: ArraySpec, measured: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        pixels = as_batch(images.shape, self.planar)[:3]
        return ArraySpec((*pixels, 4), np.uint16), ArraySpec(pixels, bool)

    def reference(self, images: Array, measured: Array) -> tuple[Array, Array]:
        zero, unit, gain, lift = measured.T[..., None, None, None]
        with np.errstate(over="ignore"):
            exact = ((self._colours(images).astype(np.float64) - zero) / unit).astype(np.float32)
            steps = grid.nearest(
                ((exact * gain.astype(np.float32) + lift.astype(np.float32)) * grid.STEPS).clip(0, 65535)
            )
        red, green, blue = np.broadcast_to(grid.channels(steps), (3, *steps.shape[:3]))
        known = np.asarray(grid.channels(np.isfinite(self._stored(images))).all(axis=0))
        return np.stack([red, green, blue, (red + green + blue + 1) // 3], axis=-1), known

    def plan(self, p: Planner, images: Buffer, measured: Buffer, out: Buffer, known: Buffer) -> None:
        code, layout = self._source(p, images), self._layout(images)
        grid.launch(
            p, code, "to_levels", out.shape, images=images, brightness=measured, out=out, known=known, layout=layout
        )
