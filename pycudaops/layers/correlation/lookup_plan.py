"""Plans for cuda/correlation/lookup.cu and lookup_targets.cu."""

from itertools import accumulate
from typing import Any

import numpy as np

from pycudaops.core.elements import DType
from pycudaops.extend import Buffer, Planner, accumulator_type, ceil_div, divisor
from pycudaops.layers.argsort.groups import GROUP_LIMIT, plan_groups
from pycudaops.layers.correlation.lookup_reference import LARGEST_COORDINATE
from pycudaops.layers.correlation.maps import Maps
from pycudaops.layers.correlation.tiles import TILE_PIXELS, Slices, Tiles, pitch_for, tuning_for

_FOLD_THREADS, _FOLDED_CHANNELS = 256, 4


class LookupPlan:
    def __init__(self, p: Planner, maps: Maps, packed: Buffer, coords: Buffer, radius: int, is_planar: bool) -> None:
        self._p, self._maps, self._packed, self._coords, self._radius = p, maps, packed, coords, radius
        self._wide, self._window = accumulator_type(maps.dtype), (2 * radius + 2) ** 2
        self._pyramid = {"levels": maps.levels}
        self._common = {"packed": packed, "scale": max(maps.channels, 1) ** -0.5, "maps": maps.struct()}
        self._macros: dict[str, Any] = {
            "ELEMENT": maps.dtype,
            "COORDINATE": coords.dtype,
            "PLANAR": is_planar,
            "RADIUS": radius,
            "LEVELS": maps.level_count,
            "LARGEST_COORDINATE": LARGEST_COORDINATE,
        }

    def _tiles(self, kernel: str) -> Tiles:
        """A block has fewer warps if shared memory cannot hold all their windows."""
        tuning = tuning_for(kernel, self._maps.dtype)
        while self._window_bytes(Tiles(tuning)) > self._p.limits.shared_bytes:
            if tuning.warps == 1:
                most = int((self._p.limits.shared_bytes / (TILE_PIXELS * self._wide.itemsize) - 1) ** 0.5) // 2 - 1
                raise ValueError(f"radius is {self._radius}, but this card's shared memory holds at most {most}")
            halved = "warps_down" if tuning.warps_down > 1 else "warps_across"
            tuning = tuning._replace(**{halved: getattr(tuning, halved) // 2})
        return Tiles(tuning)

    def _window_bytes(self, tiles: Tiles) -> int:
        return tiles.slots * (self._window + 1) * self._wide.itemsize

    def _launcher(self, tiles: Tiles, result: DType, **macros: Any) -> Any:
        p, maps = self._p, self._maps
        macros |= {"RESULT": result, "STEPS": tiles.tuning.steps, **self._macros, **tiles.macros(p)}
        code = p.source("correlation/lookup.cu", **macros)

        def launch(kernel: str, parts: int, shared_bytes: int = self._window_bytes(tiles), **arguments: Any) -> None:
            arguments |= tiles.geometry(maps.count, maps.rows, maps.columns, parts)
            p.launch(code, kernel, shared_bytes=shared_bytes, coords=self._coords, pyramid=self._pyramid, **arguments)

        return launch

    def forward(self, out: Buffer) -> None:
        launch = self._launcher(self._tiles("look_up"), out.dtype, BACKWARD=False)
        launch("look_up", parts=self._maps.level_count, out=out, **self._common)

    def backward(self, dy: Buffer, da: Buffer | None, db: Buffer | None, dcoords: Buffer | None) -> None:
        p, maps, tiles = self._p, self._maps, self._tiles("source_gradient")
        slices = Slices.of(maps, tiles.tuning)
        launch = self._launcher(tiles, dy.dtype, BACKWARD=True, LOADS=slices.loads)
        if dcoords:
            launch("position_gradient", parts=1, dy=dy, dcoords=dcoords, **self._common)
        if not ((da or db) and maps.channels):
            return

        taps, items = 2 * self._radius + 1, maps.count * maps.level_count * maps.pixels
        first_cells = [0, *accumulate((level.rows + taps) * (level.columns + taps) for level in maps.levels)]
        if (cells := maps.count * first_cells[-1]) >= GROUP_LIMIT or items >= GROUP_LIMIT:
            raise ValueError(f"a has {maps.count * maps.pixels} pixels, but pixels times levels must be under 2^31")
        dwindows, keys = p.scratch((items, self._window), self._wide), db and p.scratch(items, np.uint32)
        numbering = {"keys": keys, "cells": cells, "first_cells": {"at": first_cells}}
        launch("spread_to_windows", parts=maps.level_count, dy=dy, dwindows=dwindows, **numbering)
        if da:
            pitch = pitch_for(slices.channels, da.dtype)
            arguments = {"dwindows": dwindows, "da": da, "pitch": pitch, **self._common}
            launch("source_gradient", slices.count, shared_bytes=tiles.slots * pitch * da.itemsize, **arguments)
        if db and keys:
            self._target_gradient(db, dwindows, first_cells, plan_groups(p, keys, cells)._asdict())

    def _target_gradient(self, db: Buffer, dwindows: Buffer, first_cells: list[int], groups: dict[str, Any]) -> None:
        p, maps, tuning = self._p, self._maps, tuning_for("target_gradient", db.dtype)
        slices = Slices.of(maps, tuning)
        warp_bytes = TILE_PIXELS * (slices.channels + 1) * self._wide.itemsize
        if tuning.warps * warp_bytes > p.limits.shared_bytes:
            tuning = tuning._replace(warps_across=tuning.warps_across // 2)
        tilings, blocks = list[dict[str, Any]](), 0
        for number, level in reversed(list(enumerate(maps.levels))):
            bits = min(2 * number, tuning.warps.bit_length() - 1)
            down, across = ceil_div(level.rows, 4), ceil_div(level.columns, 4 * tuning.warps >> bits)
            numbering = {"across": divisor(max(across, 1)), "down": divisor(max(down, 1))}
            tilings.insert(0, {"first_block": blocks, "sharer_bits": bits, **numbering})
            blocks += maps.count * down * across * slices.count

        macros = {"LOADS": slices.loads, "WARPS": tuning.warps, "BLOCKS": tuning.blocks(p), **self._macros}
        code = p.source("correlation/lookup_targets.cu", FOLDED=_FOLDED_CHANNELS, **macros)
        sums = p.scratch(maps.count * maps.channels * (maps.plane - maps.pixels), self._wide)
        p.launch(
            code,
            "target_gradient",
            grid=blocks,
            block=32 * tuning.warps,
            shared_bytes=tuning.warps * warp_bytes,
            dwindows=dwindows,
            sums=sums,
            slices=divisor(slices.count),
            first_cells={"at": first_cells},
            tilings={"at": tilings},
            pyramid=self._pyramid,
            **groups,
            **self._common,
        )
        parts = ceil_div(maps.channels, _FOLDED_CHANNELS)
        p.launch(
            code,
            "fold_levels",
            grid=ceil_div(count := maps.count * maps.pixels * parts, _FOLD_THREADS),
            block=_FOLD_THREADS,
            sums=sums,
            db=db,
            count=count,
            maps=self._common["maps"],
            rows=divisor(maps.rows),
            columns=divisor(maps.columns),
            parts=divisor(parts),
            pyramid=self._pyramid,
        )
