"""`Matcher`: dense matches between two images."""

import threading
from itertools import count
from math import inf, prod
from typing import Any, Literal

import numpy as np

from pycudaops.core.elements import Array, Shape, is_float
from pycudaops.core.errors import OutOfMemoryError, arguments_of
from pycudaops.core.hyperparameters import Hyperparameters
from pycudaops.extend import ArraySpec, Checker
from pycudaops.images import pictures
from pycudaops.matching import search
from pycudaops.matching.engines import DeviceEngine, Engine, HostEngine
from pycudaops.matching.levels import TOP_SIDE, level_0_shape
from pycudaops.matching.stillness import prefer_standing_still
from pycudaops.runtime.arrays import view
from pycudaops.runtime.arrays.base import common_device
from pycudaops.runtime.device import Device
from pycudaops.runtime.placement import CHOICES, Placement

_check = Checker("Matcher")

_AUTOMATIC_WORK = prod(level_0_shape((720, 1280), (720, 1280), downscale=2))


def _shortage(engine: Engine, needed: int, free: int) -> str:
    return f"Matcher: this needs {needed / 1e9:,.1f} GB of {engine.memory}, but {free / 1e9:,.1f} GB is free"


class Matcher(Hyperparameters):
    """Matches two photographs across large motion with DeepMatching, which has no trained weights.

    Images are averaged over blocks of `downscale` pixels a side, which "auto" picks from their sizes. With `max_scale`,
    either image is also tried shrunk by each power of sqrt(2) up to that ratio, and with `max_rotation`, the second is
    tried at each multiple of 45 degrees within that angle. With `max_motion`, which goes with neither, only positions
    within that many pixels compete. `device` is "gpu", "cpu", or "auto", which says on standard error if it takes
    the CPU.
    """

    def __init__(
        self,
        *,
        downscale: int | Literal["auto"] = 2,
        max_scale: float = 1,
        max_rotation: float = 0,
        max_motion: float | None = None,
        device: str = "auto",
    ) -> None:
        if isinstance(downscale, str) and downscale != "auto":
            raise TypeError(_check.complaint("downscale", downscale, "an integer or 'auto'"))
        self.downscale: Any = downscale if isinstance(downscale, str) else _check.integer("downscale", downscale)
        self.max_scale = _check.real("max_scale", max_scale)
        self.max_rotation = _check.magnitude("max_rotation", max_rotation)
        self.max_motion = None if max_motion is None else _check.real("max_motion", max_motion)
        self.device = _check.choice("device", device, CHOICES)
        if not 1 <= max_scale < inf:
            raise ValueError(_check.complaint("max_scale", max_scale, "finite and at least 1"))
        if max_motion is not None and not 0 < max_motion < inf:
            raise ValueError(_check.complaint("max_motion", max_motion, "finite and positive, or None for no limit"))
        if max_motion is not None and (max_scale > 1 or max_rotation > 0):
            raise ValueError(_check.complaint("max_motion", max_motion, "None in a search over scale or rotation"))
        self._turns = search.turns_between(-self.max_rotation, self.max_rotation)
        self._engines: dict[Device | None, Engine] = {}
        self._lock = threading.Lock()
        self._placement = Placement("Matcher", self.device)

    def match(self, a: Any, b: Any) -> Array:
        """Return float32 rows `x1 y1 x2 y2 score`, in pixels from the centre of each image's top left one.

        Images are NumPy arrays or CPU tensors, (H, W) or (H, W, C), or PIL images. They may differ in size, type and
        range of brightness.
        """
        return np.ascontiguousarray(self._match(a, b)[:, :5])

    def downscale_for(self, a: Any, b: Any) -> int:
        """Return the factor that `match` uses for these images, which `densify` needs. Only their sizes count."""
        return self._downscale(pictures.checked("Matcher", "a", a).shape, pictures.checked("Matcher", "b", b).shape)

    def _downscale(self, a: Shape, b: Shape) -> int:
        if self.downscale != "auto":
            return int(self.downscale)
        return next(factor for factor in count(2) if prod(level_0_shape(a, b, factor)) <= _AUTOMATIC_WORK)

    def match_descriptors(self, d1: Any, d2: Any) -> Array:
        """Match features of your own by direction: (H1, W1, D) for the patches, and (H2, W2, D) for the positions.

        Return float32 rows `4j+2, 4i+2, x, y, score` for patch (i, j) at position (y, x). Only `device` has any effect.
        """
        with arguments_of("Matcher"):
            views = view(d1, "d1"), view(d2, "d2")
            first, second = views[0].traits, views[1].traits
            for name, given, least in (("d1", first, 1), ("d2", second, TOP_SIDE + 1)):
                if not is_float(given.dtype):
                    raise TypeError(f"{name} has type {given.dtype}, but must be a floating type")
                if len(given.shape) != 3 or min(given.shape[:2]) < least or not given.shape[2]:
                    raise ValueError(f"{name} has shape {given.shape}, but must be (H, W, D), at least {least} a side")
            if first.shape[2] != second.shape[2]:
                raise ValueError(f"d2 has length {second.shape[2]}, but must have that of d1, {first.shape[2]}")
            on_host = first.library.on_host
            if on_host != second.library.on_host or (self.device == "cpu" and not on_host):
                raise TypeError("d1 and d2 must both be on the host, or both on a GPU if device is not 'cpu'")
            device = common_device((first, second))

        engine = self._engine(device)
        needed = engine.bytes_for_descriptors(
            ArraySpec(first.shape, first.dtype), ArraySpec(second.shape, second.dtype)
        )
        if needed > (free := engine.bytes_free()):
            raise OutOfMemoryError(f"{_shortage(engine, needed, free)}. Give fewer patches or positions")
        self._placement.announce()
        return np.ascontiguousarray(engine.match_descriptors(*views).matches)

    def _match(self, a: Any, b: Any, names: tuple[str, str] = ("a", "b"), device: Device | None = None) -> Array:
        """Return `match`'s rows with a sixth column, the code of their run.

        Errors call the images by `names`. A `device` takes the place of the one that the hyperparameter asks for.
        """
        pair = [pictures.prepare("Matcher", *given) for given in zip(names, (a, b), strict=True)]
        shapes = pair[0].pixels.shape[:2], pair[1].pixels.shape[:2]
        downscale = self._downscale(*shapes)
        for name, shape in zip(names, shapes, strict=True):
            if (side := min(shape)) < search.MIN_SIDE * downscale:
                size, least = f"{shape[1]} x {shape[0]}", search.MIN_SIDE * downscale
                remedy = f"a larger image{f', or --downscale {side // search.MIN_SIDE}' * (side >= search.MIN_SIDE)}"
                raise ValueError(f"Matcher: {name} is {size}, but must be at least {least} a side. Use {remedy}")
        engine = self._engine(device)
        runs = self._affordable_runs(engine, *shapes, downscale)
        self._placement.announce()
        if any(pictures.is_blank(image.pixels) for image in pair):
            return np.empty((0, 6), np.float32)

        poses = ((run.a.render(pair[0]), run.b.render(pair[1])) for run in runs)
        bests = [engine.match_images(*posed, downscale, self.max_motion) for posed in poses]
        if [run.code for run in runs] == [0]:
            matches = bests[0].matches
            records = np.zeros((len(matches), 6), np.float32, order="F")
            records[:, :5] = matches
        else:
            records = search.merge(runs, [best.records for best in bests], downscale)
        if runs[0].code == 0 and bests[0].still is not None:
            prefer_standing_still(records, bests[0].still, runs[0].level_count(downscale))
        records[:, :4] = records[:, :4] * downscale - 0.5
        return records

    def _affordable_runs(self, engine: Engine, a: Shape, b: Shape, wanted: int) -> list[search.Run]:
        def cost(downscale: int) -> tuple[list[search.Run], int]:
            runs = list(search.list_runs(a, b, downscale, self.max_scale, self._turns))
            return runs, max(engine.bytes_for_images(run.a.shape, run.b.shape, downscale) for run in runs)

        (runs, needed), free = cost(wanted), engine.bytes_free()
        if needed <= free:
            return runs
        larger = range(wanted + 1, min(*a, *b) // search.MIN_SIDE + 1)
        fits = next((downscale for downscale in larger if cost(downscale)[1] <= free), None)
        remedy = f"--downscale {fits} fits" if fits else "No --downscale fits: shrink or crop the images"
        raise OutOfMemoryError(f"{_shortage(engine, needed, free)}. {remedy}")

    def _engine(self, device: Device | None = None) -> Engine:
        """Return the engine for `device`, or else the one that the hyperparameter asks for."""
        with self._lock:
            device = device or self._placement.device()
            if device not in self._engines:
                self._engines[device] = DeviceEngine(device) if device else HostEngine()
            return self._engines[device]


class TurningMatcher(Matcher):
    """Tries these `turns` of 45 degrees, which need not include 0. It is not pickled."""

    def __init__(self, turns: list[int], **settings: Any) -> None:
        super().__init__(**settings)
        self._turns = turns
