"""`Matcher`: dense matches between two images."""

import sys
import threading
from collections.abc import Hashable
from math import inf, prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape, is_float
from pycudaops.core.errors import OutOfMemoryError, UnavailableError
from pycudaops.layers.arguments import Checker
from pycudaops.matching import images, search
from pycudaops.matching.descriptors import DEPTH
from pycudaops.matching.engines import Cpu, Engine, Gpu
from pycudaops.matching.levels import TOP_SIDE
from pycudaops.runtime import toolkit
from pycudaops.runtime.arrays import common_runner, view
from pycudaops.runtime.context import Context
from pycudaops.runtime.launcher import Launcher

_check = Checker("Matcher")


def _shortage(engine: Engine, needed: int, free: int) -> str:
    return f"Matcher: this needs {needed / 1e9:,.1f} GB of {engine.memory}, but {free / 1e9:,.1f} GB is free"


class Matcher:
    """Matches two photographs across large motion with DeepMatching, which has no trained weights.

    Images are averaged over blocks of `downscale` pixels a side. With `max_scale`, either image is also tried shrunk by
    each power of sqrt(2) up to that ratio, and with `max_rotation`, the second is tried at each multiple of 45 degrees
    within that angle. `device` is "gpu", "cpu", or "auto", which says on standard error if it takes the CPU.
    """

    def __init__(
        self, *, downscale: int = 2, max_scale: float = 1, max_rotation: float = 0, device: str = "auto"
    ) -> None:
        self._settings: dict[str, Any] = {
            "downscale": _check.integer("downscale", downscale),
            "max_scale": _check.real("max_scale", max_scale),
            "max_rotation": _check.magnitude("max_rotation", max_rotation),
            "device": _check.choice("device", device, ("auto", "gpu", "cpu")),
        }
        if not 1 <= max_scale < inf:
            raise ValueError(_check.complaint("max_scale", max_scale, "finite and at least 1"))
        reach = self._settings["max_rotation"]
        self._turns = search.turns_between(-reach, reach)
        self._engines: dict[Hashable, Engine] = {}
        self._lock = threading.Lock()
        self._notice = ""

    @property
    def downscale(self) -> int:
        return int(self._settings["downscale"])

    def __getstate__(self) -> dict[str, Any]:
        return dict(self._settings)

    def __setstate__(self, settings: dict[str, Any]) -> None:
        Matcher.__init__(self, **settings)

    def __repr__(self) -> str:
        return f"Matcher({', '.join(f'{name}={value!r}' for name, value in self._settings.items())})"

    def match(self, a: Array, b: Array) -> Array:
        """Return float32 rows `x1 y1 x2 y2 score`, in pixels from the centre of each image's top left one.

        Images are (H, W) or (H, W, C), and may differ in size. They are uint8, uint16, or run from 0 to 1 or 255.
        """
        return np.ascontiguousarray(self._match(a, b)[:, :5])

    def match_descriptors(self, d1: Any, d2: Any) -> Array:
        """Match unit-length features of your own: (H1, W1, D) for the patches, and (H2, W2, D) for the positions.

        Return float32 rows `4j+2, 4i+2, x, y, score` for patch (i, j) at position (y, x). Only `device` has any effect.
        """
        views = {name: view(given, "Matcher", name) for name, given in (("d1", d1), ("d2", d2))}
        forms = {name: found.form for name, found in views.items()}
        for (name, form), least in zip(forms.items(), (1, TOP_SIDE + 1), strict=True):
            if not is_float(form.dtype):
                raise TypeError(f"Matcher: {name} has type {form.dtype}, but must be a floating type")
            if len(form.shape) != 3 or min(form.shape[:2]) < least or not form.shape[2]:
                raise ValueError(
                    f"Matcher: {name} has shape {form.shape}, but must be (H, W, D), at least {least} a side"
                )
        first, second = forms.values()
        if first.shape[2] != second.shape[2]:
            raise ValueError(f"Matcher: d2 has length {second.shape[2]}, but must have that of d1, {first.shape[2]}")
        on_host = first.library is None
        if on_host != (second.library is None) or (self._settings["device"] == "cpu" and not on_host):
            raise TypeError("Matcher: d1 and d2 must both be on the host, or both on a GPU if device is not 'cpu'")

        engine = self._engine(None if on_host else common_runner(forms.values(), "Matcher"))
        with engine.active():
            needed = engine.bytes_needed((*first.shape[:2], *second.shape[:2]), first.shape[2], 0)
            if needed > (free := engine.bytes_free()):
                raise OutOfMemoryError(f"{_shortage(engine, needed, free)}. Give fewer patches or positions")
            self._announce()
            packed = (engine.pack(engine.put(found.host) if on_host else found) for found in views.values())
            return engine.correlate(*packed).matches

    def _match(self, a: Array, b: Array, names: tuple[str, str] = ("a", "b")) -> Array:
        """Return `match`'s rows with a sixth column, the code of their run. Errors call the images by `names`."""
        pair = [images.prepare("Matcher", *given) for given in zip(names, (a, b), strict=True)]
        downscale = self.downscale
        for name, image in zip(names, pair, strict=True):
            if (side := min(image.shape[:2])) < search.MIN_SIDE * downscale:
                size, least = f"{image.shape[1]} x {image.shape[0]}", search.MIN_SIDE * downscale
                remedy = f"a larger image{f', or --downscale {side // search.MIN_SIDE}' * (side >= search.MIN_SIDE)}"
                raise ValueError(f"Matcher: {name} is {size}, but must be at least {least} a side. Use {remedy}")
        shapes, engine = (pair[0].shape[:2], pair[1].shape[:2]), self._engine()
        with engine.active():
            runs = self._affordable_runs(engine, *shapes)
            self._announce()
            bests = []
            for run in runs:
                pixels = engine.describe("a", run.a.render(pair[0])), engine.describe("b", run.b.render(pair[1]))
                bests.append(engine.correlate(*engine.cut(*pixels)))
        if [run.code for run in runs] == [0]:
            records = np.pad(bests[0].matches, [(0, 0), (0, 1)])
        else:
            records = search.merge(runs, [best.records for best in bests], downscale)
        records[:, :4] = records[:, :4] * downscale - 0.5
        return records

    def _affordable_runs(self, engine: Engine, a: Shape, b: Shape) -> list[search.Run]:
        def cost(downscale: int) -> tuple[list[search.Run], int]:
            runs = list(search.list_runs(a, b, downscale, self._settings["max_scale"], self._turns))
            return runs, max(
                engine.bytes_needed(run.level_0(downscale), DEPTH, max(prod(seen.shape) for seen in run))
                for run in runs
            )

        (runs, needed), free = cost(self.downscale), engine.bytes_free()
        if needed <= free:
            return runs
        larger = range(self.downscale + 1, min(*a, *b) // search.MIN_SIDE + 1)
        fits = next((downscale for downscale in larger if cost(downscale)[1] <= free), None)
        remedy = f"--downscale {fits} fits" if fits else "No --downscale fits: shrink or crop the images"
        raise OutOfMemoryError(f"{_shortage(engine, needed, free)}. {remedy}")

    def _engine(self, launcher: Launcher | None = None) -> Engine:
        """Return the engine for the context of `launcher`, or else the one that `device` asks for."""
        with self._lock:
            if launcher is None and None not in self._engines and self._settings["device"] != "cpu":
                try:
                    launcher = self._find_gpu()
                except UnavailableError as error:
                    if self._settings["device"] == "gpu":
                        raise
                    self._notice = f"Matcher: using the CPU, since {str(error).splitlines()[0]}\n"
            if launcher not in self._engines:
                self._engines[launcher] = Gpu(self.downscale, launcher) if launcher else Cpu(self.downscale)
            return self._engines[launcher]

    def _announce(self) -> None:
        """Say once why the CPU is used. This waits until work starts, so that a refusal stays one line."""
        notice, self._notice = self._notice, ""
        print(notice, end="", file=sys.stderr)

    def _find_gpu(self) -> Launcher:
        launcher = Launcher.of(Context.default())
        if launcher not in self._engines:
            toolkit.require_compilers(launcher.context.architecture)
        return launcher


class TurningMatcher(Matcher):
    """Tries these `turns` of 45 degrees, which need not include 0. It is not pickled."""

    def __init__(self, turns: list[int], **settings: Any) -> None:
        super().__init__(**settings)
        self._turns = turns
