"""A Gaussian blur whose sigmas come with each call, so that a random augmentation needs no new plan."""

from dataclasses import dataclass
from functools import lru_cache, partial

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.layers.gaussian_pool import gaussian_taps
from pycudaops.layers.pooling import Pool, Spread
from pycudaops.layers.pooling.reference import AxisFilter


@lru_cache(maxsize=64)
def _taps(window: int, sigma: float) -> tuple[float, ...]:
    return gaussian_taps(window, sigma, mean=0.0, normalize="l1")


def blur_filter(window: int, sigma: float) -> AxisFilter:
    """Return one axis of the blur. It reflects the image, and keeps its size."""
    return AxisFilter(_taps(window, sigma), stride=1, before=window // 2, after=window // 2, mode="reflect")


@dataclass(frozen=True)
class _Blurring(Op):
    height: int
    width: int
    layout: str

    batch_axis = 0

    def filters(self, sigma_y: float = 1.0, sigma_x: float = 1.0) -> tuple[AxisFilter, AxisFilter]:
        return blur_filter(self.height, sigma_y), blur_filter(self.width, sigma_x)

    def changing_filters(self, p: Planner) -> tuple[AxisFilter, ...]:
        return tuple(
            axis._replace(changing_taps=p.computed(partial(_taps, len(axis.taps)), sigma))
            for axis, sigma in zip(self.filters(), ("sigma_y", "sigma_x"), strict=True)
        )


@dataclass(frozen=True)
class BlurGradient(_Blurring):
    input_shape: Shape

    def infer(self, dy: ArraySpec) -> ArraySpec:
        return Spread(self.filters(), self.layout, self.input_shape).infer(dy)

    def reference(self, dy: Array, *, sigma_y: float, sigma_x: float) -> Array:
        return Spread(self.filters(sigma_y, sigma_x), self.layout, self.input_shape).reference(dy)

    def plan(self, p: Planner, dy: Buffer, dx: Buffer) -> None:
        Spread(self.changing_filters(p), self.layout, self.input_shape).plan(p, dy, dx)


@dataclass(frozen=True)
class Blur(_Blurring):
    gradient = BlurGradient
    linear = True

    def infer(self, x: ArraySpec) -> ArraySpec:
        return Pool(self.filters(), self.layout).infer(x)

    def reference(self, x: Array, *, sigma_y: float, sigma_x: float) -> Array:
        return Pool(self.filters(sigma_y, sigma_x), self.layout).reference(x)

    def plan(self, p: Planner, x: Buffer, y: Buffer) -> None:
        Pool(self.changing_filters(p), self.layout).plan(p, x, y)
