"""Argsort's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.geometry import with_width
from pycudaops.extend import BadCall, Benchmark, Case, Declaration, random_array
from pycudaops.layers.argsort import Argsort, Gather
from pycudaops.testing.cases.dice import Dice

_SPECIALS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def _awkward(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    """Random values, with many ties, neighbours that differ in their last bit, denormals, zeros and any bits at all."""
    if np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        ends = rng.choice(np.array([limits.min, 0, 1, limits.max], dtype), size=shape)
        return np.where(rng.integers(4, size=shape), rng.integers(limits.min, limits.max, shape, dtype), ends)
    x = random_array(rng, shape, dtype)
    kind, bits = rng.integers(8, size=shape), x.view(f"u{x.itemsize}")
    x[kind == 0] = rng.integers(-3, 4, size=shape)[kind == 0]
    x[kind == 1] = rng.choice(_SPECIALS, size=shape)[kind == 1]
    bits[kind == 2] = rng.integers(np.iinfo(bits.dtype).max, size=shape, dtype=bits.dtype)[kind == 2]
    bits ^= (rng.integers(2, size=shape) * (kind < 2)).astype(bits.dtype)
    return x


DATA: dict[str, Callable[[np.random.Generator, Shape, str], Array]] = {
    "random": random_array,
    "awkward": _awkward,
    "equal": lambda rng, shape, dtype: np.full(shape, 1.5, dtype),
    "sorted": lambda rng, shape, dtype: np.sort(random_array(rng, shape, dtype)),
    "narrow": lambda rng, shape, dtype: rng.uniform(128.6, 128.7, shape).astype(dtype),
    "nan": lambda rng, shape, dtype: np.full(shape, np.nan, dtype),
}


def sort_case(layer: Argsort, shape: Shape, dtype: str = "float32", data: str = "awkward", offset: int = 0) -> Case:
    def inputs(rng: np.random.Generator) -> list[Array]:
        return [DATA[data](rng, shape, dtype)]

    return Case(
        layer, "fprop", f"{data} {dtype}{list(shape)}", inputs, {"inference": True}, (offset, offset), exact=True
    )


def scatter_case(
    k: int | None,
    shape: Shape,
    dtype: str = "float32",
    index_type: str = "int32",
    offset: int = 0,
    axis: int = -1,
    **keywords: Any,
) -> Case:
    """With `check=False` and int64, some of the indices are out of range."""
    others, width = list(shape), shape[axis]
    del others[axis]
    kept = width if k is None else k
    entries = with_width(shape, axis, kept)

    def inputs(rng: np.random.Generator) -> list[Array]:
        indices = np.array([rng.choice(width, kept, replace=False) for _ in range(prod(others))], index_type)
        indices = np.moveaxis(indices.reshape(*others, kept), -1, axis).copy()
        if index_type == "int64" and keywords.get("check") is False:
            indices.flat[::7] += rng.choice([-width, width, 2**32, -(2**40)], size=len(indices.flat[::7]))
        return [random_array(rng, entries, dtype), indices]

    exact, keywords = "alpha" not in keywords, {"input_shape": shape, **keywords}
    description = f"{dtype}{list(entries)}, indices={index_type}"
    return Case(
        Argsort(k, axis=axis), "bprop", description, inputs, keywords, (offset, offset), exact, named=("indices",)
    )


def gather_case(shape: Shape, axis: int, dtype: str, index_type: str) -> Case:
    """Some of the indices are out of range."""

    def inputs(rng: np.random.Generator) -> list[Array]:
        indices = rng.integers(-1, shape[axis] + 1, with_width(shape, axis, 5))
        return [random_array(rng, shape, dtype), indices.astype(index_type)]

    return Case(Gather(axis), "__call__", f"{dtype}{list(shape)}, indices={index_type}", inputs, exact=True)


def cases() -> Iterator[Case]:
    # Widths are at both edges of each kernel's range on an H100, and other cards have their edges elsewhere.
    up, down = Argsort(), Argsort(descending=True)
    for shape in ((70, 1), (3, 50, 2), (37, 7), (9, 33), (5, 200), (6, 256), (3, 257), (2, 3000), (2, 4096)):
        yield sort_case(up, shape)
    for width in (12000, 32769):
        yield sort_case(down, (1, width))
    for dtype in ("float16", "bfloat16", "float64"):
        yield sort_case(down, (5, 129), dtype, offset=1)
        yield sort_case(down, (1, 4000), dtype)
        yield sort_case(Argsort(40), (2, 9000), dtype, offset=3)
    yield sort_case(up, (2, 53249), "float16", offset=1)
    yield sort_case(up, (1, 29100), "float64")
    yield sort_case(up, (3, 460_000), "uint8")  # enough for the large tiles
    yield sort_case(up, (9, 128), "float64")
    yield sort_case(down, (1025,))
    for data in ("random", "narrow", "equal"):  # Awkward rows always need their whole keys, and these seldom do.
        yield sort_case(up, (9, 256), data=data)
        yield sort_case(down, (21, 50), "float64", data)

    # Top-k by sorting, by one selection, by several, and by a selection across blocks before either kind of sort.
    for k, shape in [
        (3, (11, 100)),
        (1, (3, 2048)),
        (1, (3, 2049)),
        (512, (2, 2049)),
        (513, (2, 2049)),
        (64, (2, 32768)),
    ]:
        yield sort_case(Argsort(k, descending=True), shape)
    yield sort_case(Argsort(2048, descending=True), (1, 150_001))
    yield sort_case(Argsort(2049, descending=True), (2, 53300))
    yield sort_case(Argsort(20_000, index_type="int64"), (1, 33300), "bfloat16")
    yield sort_case(Argsort(3000), (1, 20000), data="equal")
    for data in ("equal", "sorted", "narrow", "nan"):
        yield sort_case(down, (1, 3000), data=data)
        yield sort_case(Argsort(50, descending=True), (1, 20000), data=data)
    yield sort_case(down, (1, 24000), data="equal")
    yield sort_case(up, (66000, 2))
    for layer, shape in ((Argsort(0), (3, 5)), (up, (3, 0)), (up, (0, 5))):
        yield sort_case(layer, shape)

    # Integers, whose greatest has the key that padding has.
    wide = partial(Argsort, index_type="int64")
    yield sort_case(wide(), (5, 200), "int32")
    yield sort_case(wide(descending=True), (2, 3000), "int64")
    yield sort_case(wide(30), (2, 9000), "int16")
    yield sort_case(wide(17_000, descending=True), (1, 20000), "int8")
    yield sort_case(wide(), (3, 700), "bool", "random")

    # Other axes: in place, and transposed in tiles that are tall, square, flat, and of several matrices.
    for shape in ((2, 70, 45), (300, 5, 3), (3, 900, 2), (1, 2100, 2), (1, 2050, 33), (1, 2, 131_100), (22_000, 4, 3)):
        yield sort_case(wide(axis=1), shape)
    yield sort_case(Argsort(4, axis=0), (40, 3, 5), "float16", offset=1)
    yield sort_case(Argsort(9, axis=1), (2, 300, 3), "float64")
    yield sort_case(Argsort(4, axis=0), (2049, 3), "float16", offset=1)
    yield scatter_case(None, (2, 70, 45), index_type="int64", axis=1)
    yield scatter_case(3, (40, 9), "float16", axis=0, alpha=0.7, beta=-0.3)

    # The gradient: whole rows, segments, and bins.
    for shape in ((5000, 1), (3, 30, 200), (2, 4096), (2, 8193), (1, 58108), (2, 58109)):
        yield scatter_case(None, shape)
    for k, shape in [(0, (3, 50)), (7, (4, 8192)), (64, (3, 8193)), (4096, (1, 70000)), (4097, (2, 70000))]:
        yield scatter_case(k, shape)
    for kept, shape in ((None, (7, 333)), (100, (2, 20001)), (None, (1, 120_001))):
        yield scatter_case(kept, shape, "float16", "int64", offset=3, check=False)
        yield scatter_case(kept, shape, "float64", alpha=0.7, beta=-0.3)
    yield scatter_case(70_000, (1, 2**19 + 1))
    yield scatter_case(5000, (1, 2048 * 8192 + 1), "float16")
    yield scatter_case(5, (3, 40), "bfloat16", "int64", alpha=2.0)

    yield gather_case((7, 9, 11), 1, "float16", "int32")
    yield gather_case((70, 9), -1, "float64", "int64")


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    shape, dtype = dice.shape(100, 700_000, elements=700_000), dice.dtype()
    axis, index_type = dice.choice((0, 1, 1)), dice.choice(("int32", "int64"))
    k = dice.choice((None, dice.size(shape[axis])))
    if dice.flag():
        return scatter_case(k, shape, dtype, index_type, dice.offset(), axis, **dice.blend())
    data = dice.choice(("random", "awkward", *DATA))
    if data == "awkward" and dice.flag():
        dtype = dice.choice(("uint8", "int8", "int16", "int32", "uint32", "int64"))
    layer = Argsort(k, descending=dice.flag(), axis=axis, index_type=index_type)
    return sort_case(layer, shape, dtype, data, dice.offset())


_DY, _INDICES = np.ones((2, 3), np.float32), np.array([[2, 1, 0], [0, 1, 2]], np.int32)


def _bprop(indices: Array, k: int | None = None, **keywords: Any) -> Callable[[Any], object]:
    return lambda put: Argsort(k).bprop(put(_DY), indices=put(indices), **keywords)


BAD_CALLS = [
    BadCall(ValueError, "k is -1, but must be at least 0", lambda _: Argsort(-1)),
    BadCall(TypeError, "descending is 'yes'", lambda _: Argsort(descending="yes")),  # type: ignore[arg-type]
    BadCall(ValueError, "k is 4, but must be at most the width of x, 3", lambda put: Argsort(4).fprop(put(_DY))),
    BadCall(ValueError, r"x has shape \(\)", lambda put: Argsort().fprop(put(np.array(1.0)))),
    BadCall(ValueError, "width 2147483648", lambda put: Argsort().fprop(put(np.empty((0, 2**31), np.float32)))),
    BadCall(ValueError, "must have an axis 2", lambda put: Argsort(axis=2).fprop(put(_DY))),
    BadCall(ValueError, "index_type is 'int16'", lambda _: Argsort(index_type="int16")),
    BadCall(TypeError, "x has type complex64", lambda put: Argsort().fprop(put(_DY.astype(np.complex64)))),
    BadCall(TypeError, "must be a pair of arrays", lambda put: Argsort().fprop(put(_DY), out=put(_DY))),
    BadCall(TypeError, r"out\[1\] has type float32", lambda put: Argsort().fprop(put(_DY), out=(put(_DY), put(_DY)))),
    BadCall(ValueError, "bprop needs indices", lambda put: Argsort().bprop(put(_DY))),
    BadCall(ValueError, "bprop needs the input's shape", _bprop(_INDICES, k=3)),
    BadCall(ValueError, "indices holds 3, but each must be from 0 to 2", _bprop(_INDICES + 1)),
    BadCall(ValueError, "indices holds 0, .* and differ from the rest of its row", _bprop(_INDICES // 2)),
    BadCall(ValueError, "indices holds -1,", _bprop(_INDICES - 1)),
    BadCall(ValueError, "indices holds 4294967296,", _bprop(_INDICES.astype(np.int64) // 2 << 32)),
    BadCall(TypeError, "indices has type uint8", _bprop(_INDICES.astype(np.uint8))),
    BadCall(ValueError, r"indices has shape \(1, 3\)", _bprop(_INDICES[:1])),
    BadCall(ValueError, r"dy has shape \(2, 3\), but must be \(2, 2\)", _bprop(_INDICES, input_shape=(2, 2))),
    BadCall(ValueError, "input_shape has width 2147483648", _bprop(_INDICES, input_shape=(2, 2**31))),
]

BENCHMARKS = [(262144, 256, None), (16384, 4096, None), (2048, 32768, None), (64, 1048576, None), (4096, 32768, 64)]


def benchmarks_for(count: int, width: int, k: int | None, data: str = "random") -> Iterator[Benchmark]:
    """The rows for both passes. A million elements or so repeat, which keeps the NumPy check short."""
    period = 1 << max(2**20 // width, 1).bit_length() - 1
    label, shape = f"{count}x{width}{'' if k is None else f' top {k}'} float32", (period, width)

    def sort(torch: Any, x: Any) -> Callable[[], Any]:
        return (lambda: torch.sort(x, stable=True)[0]) if k is None else lambda: torch.topk(x, k)[0]

    def scatter(torch: Any, dy: Any, indices: Any) -> Callable[[], Any]:
        dx, wide = dy.new_empty(len(dy), width), indices.long()
        return (lambda: dx.scatter_(1, wide, dy)) if k is None else lambda: dx.zero_().scatter_(1, wide, dy)

    layer = Argsort(k, descending=k is not None)
    yield Benchmark(f"{label} fprop", sort_case(layer, shape, data=data), count // period, {"eager": sort})
    # Unchecked, as the layer's own indices are.
    yield Benchmark(f"{label} bprop", scatter_case(k, shape, check=False), count // period, {"eager": scatter})


def benchmarks() -> Iterator[Benchmark]:
    for benchmark in BENCHMARKS:
        yield from benchmarks_for(*benchmark)


TINY = [sort_case(Argsort(), (2, 8)), scatter_case(None, (2, 8), check=False)]
DECLARATION = Declaration(
    Argsort, cases, bad_calls=BAD_CALLS, random_case=random_case, benchmarks=benchmarks, tiny=TINY
)
