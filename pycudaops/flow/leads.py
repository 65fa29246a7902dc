"""What the seeds of one level are told besides their priors: the matcher's hints, and the caller's guess."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import Buffer, Op
from pycudaops.flow import grid


@dataclass(frozen=True)
class LevelOp(Op):
    """A stage that works on the seeds of one level."""

    level: int
    depth: int  # how many levels it is below the top
    position: int  # the side of one of the matcher's positions, in sixteenths of a full-size pixel

    @property
    def is_top(self) -> bool:
        return self.depth == 0

    def hints(self, cells: Array | None, seeds: Shape) -> Array:
        """Return each seed's hint, in whole pixels."""
        if cells is None:
            return np.zeros((*seeds[:3], 2), np.int32)
        hints = grid.clamped(cells, *((16 * n << self.level) // self.position for n in grid.coordinates(seeds)))
        return np.asarray((self.position * hints >> self.level) + 8 >> 4)

    def hints_argument(self, cells: Buffer | None) -> dict[str, Any]:
        return {"cells": cells, "size": grid.size_if_any(cells), "position": self.position, "level": self.level}

    def guessed(self, guess: Array | None, seeds: grid.Some, otherwise: Array) -> Array:
        """Return u and v of the guess in whole pixels, or `otherwise` where there is none."""
        if guess is None:
            return otherwise
        image, y, x = seeds
        motion = grid.clamped(guess[image : image + 1], y << self.level, x << self.level)[0, 0].T / 2**self.level
        return np.where(np.isnan(motion), otherwise, grid.nearest(np.nan_to_num(motion)))

    def guess_argument(self, guess: Buffer | None) -> dict[str, Any]:
        return {"motions": guess, "size": grid.size_if_any(guess), "level": self.level}
