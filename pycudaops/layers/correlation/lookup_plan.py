"""Plans for cuda/correlation/lookup.cu, and for the three files of its gradients."""

from itertools import accumulate
from math import isqrt
from typing import Any

import numpy as np

from pycudaops.core.elements import DType
from pycudaops.core.source import Source
from pycudaops.extend import Buffer, Planner, accumulator_type, ceil_div, divisor
from pycudaops.layers.argsort.groups import GROUP_LIMIT, plan_groups
from pycudaops.layers.correlation.lookup_reference import LARGEST_COORDINATE
from pycudaops.layers.correlation.maps import Maps
from pycudaops.layers.correlation.tiles import TILE_PIXELS, Slices, Tiles, pitch_for, tuning_for

_THREADS, _FOLDED_CHANNELS = 256, 4


class LookupPlan:
    def __init__(self, p: Planner, maps: Maps, packed: Buffer, coords: Buffer, radius: int, is_planar: bool) -> None:
        self._p, self._maps, self._coords, self._radius = p, maps, coords, radius
        self._wide, self._window = accumulator_type(maps.dtype), (2 * radius + 2) ** 2
        self._pyramid = {"levels": maps.levels}
        self._common: dict[str, Any] = {"packed": packed, "scale": maps.lookup_scale, "maps": maps.struct()}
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
        tuning, room = tuning_for(self._p, kernel, self._maps.dtype), self._p.limits.shared_bytes
        while self._window_bytes(Tiles(tuning)) > room:
            if tuning.warps == 1:
                most = isqrt(room // (TILE_PIXELS * self._wide.itemsize) - 1) // 2 - 1
                raise ValueError(f"radius is {self._radius}, but this card's shared memory holds at most {most}")
            tuning = tuning._replace(warps=tuning.warps // 2)
        return Tiles(tuning)

    def _window_bytes(self, tiles: Tiles) -> int:
        return tiles.slots * (self._window + 1) * self._wide.itemsize

    def _source(self, name: str, tiles: Tiles, result: DType, **macros: Any) -> Source:
        return self._p.source(f"correlation/{name}.cu", RESULT=result, **macros, **self._macros, **tiles.macros())

    def _over_pixels(self, tiles: Tiles, **cuts: int) -> dict[str, Any]:
        """Return what every launch over tiles of a's pixels takes."""
        geometry = tiles.geometry(self._maps.count, self._maps.rows, self._maps.columns, **cuts)
        return {"coords": self._coords, "pyramid": self._pyramid, **geometry}

    def _by_level(self, tiles: Tiles) -> dict[str, Any]:
        return {"shared_bytes": self._window_bytes(tiles), **self._over_pixels(tiles, rounds=self._maps.level_count)}

    def forward(self, out: Buffer) -> None:
        tiles = self._tiles("look_up")
        code = self._source("lookup", tiles, out.dtype, STEPS=tiles.tuning.steps)
        self._p.launch(code, "look_up", out=out, **self._common, **self._by_level(tiles))

    def backward(self, dy: Buffer, da: Buffer | None, db: Buffer | None, dcoords: Buffer | None) -> None:
        if dcoords:
            self._position_gradient(dy, dcoords)
        if (da or db) and self._maps.channels:
            self._feature_gradients(dy, da, db)

    def _position_gradient(self, dy: Buffer, dcoords: Buffer) -> None:
        p, tiles, count = self._p, self._tiles("look_up"), dcoords.size
        code = self._source("lookup_positions", tiles, dy.dtype, STEPS=tiles.tuning.steps)
        shares = p.scratch((self._maps.level_count, count), self._wide)
        p.launch(code, "position_gradient", dy=dy, shares=shares, count=count, **self._common, **self._by_level(tiles))
        p.launch(
            code,
            "add_levels",
            grid=ceil_div(count, _THREADS),
            block=_THREADS,
            shares=shares,
            dcoords=dcoords,
            count=count,
        )

    def _feature_gradients(self, dy: Buffer, da: Buffer | None, db: Buffer | None) -> None:
        p, maps, tiles = self._p, self._maps, self._tiles("source_gradient")
        taps, items = 2 * self._radius + 1, maps.count * maps.level_count * maps.pixels
        first_cells = [0, *accumulate((level.rows + taps) * (level.columns + taps) for level in maps.levels)]
        if (cells := maps.count * first_cells[-1]) >= GROUP_LIMIT or items >= GROUP_LIMIT:
            raise ValueError(f"a has {maps.count * maps.pixels} pixels, but pixels times levels must be under 2^31")

        slices = Slices.of(maps, tiles.tuning)
        code = self._source("lookup_sources", tiles, dy.dtype, LOADS=slices.loads)
        dwindows, keys = p.scratch((items, self._window), self._wide), db and p.scratch(items, np.uint32)
        p.launch(
            code,
            "spread_to_windows",
            dy=dy,
            dwindows=dwindows,
            keys=keys,
            cells=cells,
            first_cells={"at": first_cells},
            **self._by_level(tiles),
        )
        if da:
            pitch = pitch_for(slices.channels, da.dtype)
            p.launch(
                code,
                "source_gradient",
                shared_bytes=tiles.slots * pitch * da.itemsize,
                dwindows=dwindows,
                da=da,
                pitch=pitch,
                **self._common,
                **self._over_pixels(tiles, parts=slices.count),
            )
        if db and keys:
            self._target_gradient(db, dwindows, first_cells, plan_groups(p, keys, cells)._asdict())

    def _target_gradient(self, db: Buffer, dwindows: Buffer, first_cells: list[int], groups: dict[str, Any]) -> None:
        p, maps, tuning = self._p, self._maps, tuning_for(self._p, "target_gradient", db.dtype)
        slices = Slices.of(maps, tuning)
        warp_bytes = TILE_PIXELS * (slices.channels + 1) * self._wide.itemsize
        if tuning.warps * warp_bytes > p.limits.shared_bytes:
            tuning = tuning._replace(warps=tuning.warps // 2)
        tilings, blocks = list[dict[str, Any]](), 0
        for number, level in reversed(list(enumerate(maps.levels))):
            bits = min(2 * number, tuning.warps.bit_length() - 1)
            down, across = ceil_div(level.rows, 4), ceil_div(level.columns, 4 * tuning.warps >> bits)
            numbering = {"across": divisor(max(across, 1)), "down": divisor(max(down, 1))}
            tilings.insert(0, {"first_block": blocks, "sharer_bits": bits, **numbering})
            blocks += maps.count * down * across * slices.count

        macros = {"LOADS": slices.loads, "WARPS": tuning.warps, "BLOCKS": tuning.blocks, **self._macros}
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
            grid=ceil_div(count := maps.count * maps.pixels * parts, _THREADS),
            block=_THREADS,
            sums=sums,
            db=db,
            count=count,
            maps=self._common["maps"],
            rows=divisor(maps.rows),
            columns=divisor(maps.columns),
            parts=divisor(parts),
            pyramid=self._pyramid,
        )
