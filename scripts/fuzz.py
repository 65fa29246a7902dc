"""Checks seeded random cases of every layer, type and layout against NumPy, with guard values around each output."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from random import Random
from typing import Any

import click

import pycudaops as ops
from pycudaops.core.elements import FLOAT_TYPES, Shape
from pycudaops.layers.image import ROW_AXIS
from pycudaops.testing.cases import Case, image_case, in_layout
from pycudaops.testing.declarations import aggregate, argsort, backtrack, channel_max_pool, merge_matches, radial_mask
from pycudaops.testing.selftest import attempt, locate

LAYOUTS, TYPES, METHODS = list(ROW_AXIS), list(FLOAT_TYPES), ("fprop", "bprop")


class Dice(Random):
    def size(self, most: int) -> int:
        """Small sizes are as likely as large ones, and a third are multiples of 8."""
        size = int((most + 1) ** self.random())
        return size // 8 * 8 if size >= 8 and self.random() < 1 / 3 else size

    def shape(self, *most: int, elements: int = 200_000) -> Shape:
        while prod(shape := tuple(map(self.size, most))) > elements:
            pass
        return shape

    def flag(self) -> bool:
        return self.random() < 0.5

    def offset(self) -> int:
        return self.choice((0, 0, 1, 2, 3))

    def blend(self) -> dict[str, Any]:
        return self.choice(({}, {}, {}, {"alpha": 0.5}, {"alpha": 0.7, "beta": -0.3}))


def image(dice: Dice, layer: Any, nchw: Shape) -> Case:
    shape, offsets = in_layout(layer.layout, nchw), (dice.offset(), dice.offset())
    return image_case(layer, dice.choice(METHODS), shape, dice.choice(TYPES), offsets=offsets, **dice.blend())


def pooling(dice: Dice) -> Case:
    window: Any = [dice.choice((1, 2, 3, 3, 4, 5, 6, 7, 9, 18)) for _ in "yx"]
    stride: Any = [dice.size(5) for _ in "yx"]
    padding: Any = [(dice.randrange(size), dice.randrange(size)) for size in window]
    layer = ops.GaussianPool(
        window,
        stride,
        padding,
        sigma=dice.uniform(0.5, 3),
        mean=dice.uniform(-1, 1),
        normalize=dice.choice(("l1", "l2", None)),
        padding_mode=dice.choice(("zeros", "reflect", "replicate")),
        layout=dice.choice(LAYOUTS),
    )
    count, channels, *sides = dice.shape(40, 70, 150, 600)
    least = (size - sum(ends) for size, ends in zip(window, padding, strict=True))
    return image(dice, layer, (count, channels, *map(max, sides, least)))


def upsampling(dice: Dice) -> Case:
    layer = ops.NearestUpsample((dice.size(4), dice.size(5)), layout=dice.choice(LAYOUTS))
    return image(dice, layer, dice.shape(40, 70, 60, 300, elements=30_000))


def sorting(dice: Dice) -> Case:
    shape, dtype = dice.shape(100, 700_000, elements=700_000), dice.choice(TYPES)
    k = dice.choice((None, dice.size(shape[1])))
    if dice.flag():
        return argsort.scatter_case(k, shape, dtype, dice.choice(("int32", "int64")), dice.offset(), **dice.blend())
    data = dice.choice(("random", "awkward", *argsort.DATA))
    return argsort.sort_case(ops.Argsort(k, descending=dice.flag()), shape, dtype, data, dice.offset())


def volume(dice: Dice) -> tuple[Shape, str]:
    return dice.shape(12, 40, 100, 2600), dice.choice(TYPES)


def aggregating(dice: Dice) -> Case:
    layer = ops.Aggregate(dice.size(5), norm=dice.choice((0, 0.9, 1)), pool=dice.flag())
    method, data = dice.choice(METHODS), dice.choice(("ties", "awkward"))
    options = {"weighted": dice.flag(), "offset": dice.offset(), **(dice.blend() if method == "bprop" else {})}
    return aggregate.aggregate_case(layer, method, *volume(dice), data, **options)


def backtracking(dice: Dice) -> Case:
    layer = ops.Backtrack(dice.size(5), exclude_borders=dice.flag())
    return backtrack.backtrack_case(layer, *volume(dice), dice.choice(("ties", "awkward")), dice.offset())


def channel_pooling(dice: Dice) -> Case:
    shape, dtype = dice.shape(4, 500, 60, 900), dice.choice(TYPES)
    layer = ops.ChannelMaxPool(dice.size(min(*shape[2:], 7)), dice.size(5))
    if dice.flag():
        return channel_max_pool.pool_case(layer, shape, dtype, dice.choice(("ties", "awkward")), dice.offset())
    index_type = dice.choice(("int32", "int64"))
    return channel_max_pool.unpool_case(layer, shape, dtype, index_type, dice.offset(), **dice.blend())


def masking(dice: Dice) -> Case:
    layer = ops.RadialMask(dice.size(40) / 2, strength=dice.uniform(0, 2))
    return radial_mask.mask_case(layer, dice.choice(METHODS), *volume(dice), dice.flag(), offset=dice.offset())


def merging(dice: Dice) -> Case:
    layer, scale = ops.MergeMatches(dice.choice((0, 2)), dice.size(8)), 2 ** dice.uniform(-1.5, 1.5)
    return merge_matches.merge_case(layer, dice.shape(60, 90), dice.shape(60, 90), scale, dice.uniform(0, 360))


MAKERS = (pooling, upsampling, sorting, aggregating, backtracking, channel_pooling, masking, merging)


@click.command(help=__doc__)
@click.argument("count", default=2000)
@click.option("--first", default=0, help="The first seed.")
@click.option("--emulate", is_flag=True)
def main(count: int, first: int, emulate: bool) -> None:
    where, seeds = locate(emulate), range(first, first + count)
    cases = [MAKERS[seed % len(MAKERS)](Dice(seed)) for seed in seeds]
    failures = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for seed, result in zip(seeds, pool.map(partial(attempt, emulate=emulate), cases), strict=True):
            if isinstance(result, str):
                failures += 1
                click.echo(f"FAILED seed {seed}: {result}")
    click.echo(f"{failures} of {count} failed on {where}: {dict(Counter(type(case.layer).__name__ for case in cases))}")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
