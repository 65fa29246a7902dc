"""The search over scale and rotation: the poses of the images that are matched, and the merging of their records."""

from collections.abc import Iterator, Sequence
from itertools import count, product, takewhile
from typing import NamedTuple

import numpy as np
from PIL import Image

from pycudaops.core.elements import Array, Shape
from pycudaops.images.pictures import Picture, grey
from pycudaops.layers.merge_matches import MergeMatches
from pycudaops.matching.levels import level_0_shape, levels_above

MIN_SIDE = 8
"""The fewest pixels along a side of an image, after downscaling."""


class Pose(NamedTuple):
    """An image of `original` rows and columns, shrunk by 2^(steps / 2) and turned anticlockwise by 45 degrees * turns.

    Coordinates here count from the top left corner of a picture, and not from the centre of that pixel.
    """

    original: Shape
    steps: int = 0
    turns: int = 0

    @property
    def ratio(self) -> float:
        return float(2 ** (self.steps / 2))

    @property
    def _shrunk_size(self) -> Array:
        return np.array([side // self.ratio for side in self.original[::-1]])

    @property
    def _turn(self) -> Array:
        cosine, sine = np.cos(self.turns * np.pi / 4), np.sin(self.turns * np.pi / 4)
        return np.array([[cosine, -sine], [sine, cosine]]).round(12)

    @property
    def shape(self) -> Shape:
        if not self.steps and not self.turns:
            return self.original
        return tuple(np.ceil(np.abs(self._turn) @ self._shrunk_size).astype(int).tolist()[::-1])

    @property
    def _to_shrunk(self) -> Array:
        return np.column_stack([self._turn, (self._shrunk_size - self._turn @ self.shape[::-1]) / 2])

    def matchable(self, downscale: int) -> bool:
        return bool(self._shrunk_size.min() >= MIN_SIDE * downscale)

    def to_original(self, downscale: int) -> Array:
        """Return the affine matrix from this pose to the original, with both downscaled."""
        return np.vstack([self.ratio * self._to_shrunk / (1, 1, downscale), (0, 0, 1)])

    def render(self, image: Picture) -> Picture:
        if not self.steps and not self.turns:
            return image
        levels = grey(image.pixels)
        picture, (width, height) = Image.fromarray(levels), self._shrunk_size.astype(int).tolist()
        if self.steps:
            box = (0, 0, width * self.ratio, height * self.ratio)
            picture = picture.resize((width, height), Image.Resampling.LANCZOS, box)
        if self.turns:
            size, matrix, fill = (self.shape[1], self.shape[0]), self._to_shrunk.ravel().tolist(), float(levels.mean())
            picture = picture.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC, fillcolor=fill)
        return image._replace(pixels=np.asarray(picture)[..., None])


class Run(NamedTuple):
    a: Pose
    b: Pose

    @property
    def code(self) -> int:
        return 8 * (self.b.steps - self.a.steps) + self.b.turns

    def level_0(self, downscale: int) -> Shape:
        return level_0_shape(self.a.shape, self.b.shape, downscale)

    def level_count(self, downscale: int) -> int:
        return 1 + len(levels_above(self.level_0(downscale)))


def turns_between(least: float, most: float) -> list[int]:
    """Return the multiples of 45 degrees from `least` to `most`, as turns from 0 to 7."""
    return [turn for turn in range(8) if (45 * turn - least) % 360 <= most - least]


def list_runs(a: Shape, b: Shape, downscale: int, max_scale: float, turns: Sequence[int]) -> Iterator[Run]:
    """Give the runs at full size first. Ratios that would leave an image too small to match are left out."""

    def steps(shape: Shape) -> Iterator[int]:
        poses = (Pose(shape, step) for step in count(1))
        wanted = takewhile(lambda pose: pose.ratio <= max_scale * 1.005 and pose.matchable(downscale), poses)
        return (pose.steps for pose in wanted)

    ratios = [(0, 0), *((0, step) for step in steps(b)), *((step, 0) for step in steps(a))]
    for (a_steps, b_steps), turn in product(ratios, turns):
        yield Run(Pose(a, a_steps), Pose(b, b_steps, turn))


def merge(runs: Sequence[Run], findings: Sequence[Array], downscale: int) -> Array:
    """Return the records `x1 y1 x2 y2 score code` that are the best for their part of both images, downscaled.

    A run's findings are `x1 y1 x2 y2 score` for each patch and then each block, in its downscaled poses.
    """
    plain = Run(*(Pose(pose.original) for pose in runs[0]))
    merged = [np.zeros((*(side // downscale // 4 for side in pose.original), 6), np.float32) for pose in plain]
    for run, found in zip(runs, findings, strict=True):
        records = np.column_stack([found, np.full(len(found), run.code, np.float32)])
        # A score is a sum over levels, which favours runs with many. Its mean favours those with few, as larger patches
        # always fit less well. This is half way between.
        records[:, 4] *= (plain.level_count(downscale) / run.level_count(downscale)) ** 0.5
        for points, pose in zip((records[:, :2], records[:, 2:4]), run, strict=True):
            matrix = pose.to_original(downscale)
            points[...] = points @ matrix[:2, :2].T + matrix[:2, 2]
            records[((points < 0) | (points * downscale > pose.original[::-1])).any(axis=1), 4] = 0
        down, across, rows, _ = run.level_0(downscale)
        grids = records[: down * across].reshape(down, across, 6), records[down * across :].reshape(rows // 4, -1, 6)
        for offset, grid, pose, accumulator in zip((0, 2), grids, run, merged, strict=True):
            MergeMatches(offset, 4).fprop(grid, pose.to_original(downscale), accumulator)

    held = [np.unique(accumulator[accumulator[..., 4] > 0], axis=0) for accumulator in merged]
    records, counts = np.unique(np.concatenate(held), axis=0, return_counts=True)
    both: Array = records[counts == 2]
    return both[np.lexsort((both[:, 0], both[:, 1]))]
