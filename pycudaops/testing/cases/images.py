"""Cases and benchmarks that the image layers' declarations share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Benchmark, Case, random_array
from pycudaops.extend.declarations import Peer
from pycudaops.layers.image import axes_to
from pycudaops.testing.cases.dice import Dice


def in_layout(layout: str, nchw: Shape) -> Shape:
    return tuple(nchw[axis] for axis in axes_to(layout))


def image_case(
    layer: Any,
    method: str,
    shape: Shape,
    dtype: str,
    *,
    offsets: tuple[int, int] = (0, 0),
    exact: bool = False,
    special: Sequence[float] = (),
    **keywords: Any,
) -> Case:
    """Return a call for an input of `shape`, on random data with the `special` values scattered through it."""
    given = shape if method == "fprop" else layer.op.infer(ArraySpec(shape, dtype)).shape

    def inputs(rng: np.random.Generator) -> list[Array]:
        data = random_array(rng, given, dtype)
        if special:
            data.flat[rng.integers(data.size, size=len(special))] = special
        return [data]

    keywords |= {"input_shape": shape} if method == "bprop" else {"inference": True}
    return Case(layer, method, f"{dtype}{list(given)}", inputs, keywords, offsets, exact)


def both_passes(layer: Any, nchw: Shape, dtype: str = "float32", **options: Any) -> list[Case]:
    shape = in_layout(layer.layout, nchw)
    return [image_case(layer, method, shape, dtype, **options) for method in ("fprop", "bprop")]


def image_benchmarks(
    layer: Any, label: str, nchw: Shape, dtype: str, peers: Callable[[str], Mapping[str, Peer]]
) -> Iterator[Benchmark]:
    """Return the rows for both passes. The first axis repeats in twos or ones, which keeps the NumPy check short."""
    first, *rest = in_layout(layer.layout, nchw)
    period = 2 if first % 4 == 0 else 1
    for method in ("fprop", "bprop"):
        case = image_case(layer, method, (period, *rest), dtype)
        yield Benchmark(f"{label} {dtype} {layer.layout} {method}", case, first // period, peers(method))


def random_image_case(dice: Dice, layer: Any, nchw: Shape) -> Case:
    shape, offsets = in_layout(layer.layout, nchw), (dice.offset(), dice.offset())
    return image_case(layer, dice.method(), shape, dice.dtype(), offsets=offsets, **dice.blend())
