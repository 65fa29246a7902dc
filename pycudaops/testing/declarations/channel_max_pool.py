"""ChannelMaxPool's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration, random_array
from pycudaops.layers.channel_max_pool import ChannelMaxPool, GatherWinners
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.volumes import benchmark_volumes, label, scores
from pycudaops.testing.checks.samples import Piece, RepeatedArray


def pool_case(layer: ChannelMaxPool, shape: Shape, dtype: str = "float32", data: str = "ties", offset: int = 0) -> Case:
    def inputs(rng: np.random.Generator) -> list[Array]:
        x = scores(rng, shape, dtype)
        if data == "awkward":  # Windows span the channels, so whole columns must be low or level to matter.
            for fill in (-np.inf, 0.0):
                x[..., rng.random(shape[3]) < 0.4] = fill
            x[x == 0] *= rng.choice([-1, 1], size=shape)[x == 0].astype(dtype)
            x.flat[rng.integers(x.size, size=12)] = [np.nan, -np.nan, np.inf] * 4
        return [x]

    text = f"{data} {dtype}{list(shape)}"
    return Case(layer, "fprop", text, inputs, {"inference": True}, (offset, offset), exact=True)


def _indices(rng: np.random.Generator, layer: ChannelMaxPool, shape: Shape) -> Array:
    cells = (shape[0], *layer.op.windows(shape).cells)
    y, x = (layer.stride * cell + rng.integers(layer.kernel_size, size=cells) for cell in np.indices(cells)[1:])
    indices: Array = (rng.integers(shape[1], size=cells) * shape[2] + y) * shape[3] + x
    return indices


def unpool_case(
    layer: ChannelMaxPool,
    shape: Shape,
    dtype: str = "float32",
    index_type: str = "int64",
    offset: int = 0,
    **keywords: Any,
) -> Case:
    """With `check=False`, some of the indices are moved, most of them out of their windows."""

    def inputs(rng: np.random.Generator) -> list[Array]:
        indices = _indices(rng, layer, shape).astype(index_type)
        if keywords.get("check") is False:
            indices.flat[::5] += rng.choice([1, -shape[3], 2**30, -(2**30)], size=len(indices.flat[::5]))
        return [random_array(rng, indices.shape, dtype), indices]

    keywords["input_shape"] = shape
    return Case(
        layer, "bprop", f"{dtype}, indices={index_type}", inputs, keywords, (offset, offset), named=("indices",)
    )


def cases() -> Iterator[Case]:
    blocks, overlapping, sparse = ChannelMaxPool(4), ChannelMaxPool(3, 1), ChannelMaxPool(2, 3)
    for data in ("ties", "awkward"):
        yield pool_case(blocks, (1, 300, 12, 24), "float16", data)
        yield pool_case(blocks, (2, 131, 13, 19), "float16", data, offset=1)  # odd planes, in chunks
        yield pool_case(overlapping, (3, 5, 37, 41), "float16", data)  # and too few channels for that
        yield pool_case(sparse, (2, 150, 9, 11), "float32", data, offset=1)
        yield pool_case(blocks, (1, 40, 5, 8000), "float32", data)  # too wide for shared memory
    yield pool_case(blocks, (1, 3, 9, 2501), "bfloat16", "awkward")
    yield pool_case(blocks, (2, 40, 9, 7), "float64", "awkward")
    yield pool_case(ChannelMaxPool(180), (2, 3, 180, 181))
    for shape in ((2, 1, 5, 7), (1, 66000, 1, 1), (66000, 2, 1, 1), (0, 3, 4, 4)):
        yield pool_case(ChannelMaxPool(1), shape)
    yield pool_case(ChannelMaxPool(2, 2**70), (2, 3, 5, 7))

    for dtype in ("float16", "float32"):
        yield unpool_case(blocks, (2, 30, 21, 35), dtype, offset=1)
        yield unpool_case(overlapping, (2, 2, 9, 11), dtype, check=False)
    yield unpool_case(sparse, (2, 3, 9, 11), "bfloat16", "int32", check=False)
    yield unpool_case(overlapping, (2, 2, 50, 51), "float64", alpha=0.7, beta=-0.3, check=False, offset=1)
    yield unpool_case(sparse, (3, 2, 10, 9), "float16", alpha=2.0, beta=1.0)
    yield unpool_case(blocks, (0, 3, 4, 4))

    def winners(rng: np.random.Generator) -> list[Array]:
        return [random_array(rng, (2, 3, 9, 8), "float32"), _indices(rng, ChannelMaxPool(3, 2), (2, 3, 9, 8))]

    yield Case(GatherWinners(3, 2), "__call__", "float32[2, 3, 9, 8]", winners, exact=True)


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    shape, dtype = dice.shape(4, 500, 60, 900), dice.dtype()
    layer = ChannelMaxPool(dice.size(min(*shape[2:], 7)), dice.size(5))
    if dice.flag():
        return pool_case(layer, shape, dtype, dice.choice(("ties", "awkward")), dice.offset())
    return unpool_case(layer, shape, dtype, dice.choice(("int32", "int64")), dice.offset(), **dice.blend())


_X, _DY, _INDICES = np.ones((1, 2, 4, 4), np.float32), np.ones((1, 2, 2), np.float32), np.array([[[0, 2], [8, 31]]])


def _fprop(size: int, x: Array) -> Callable[[Any], object]:
    return lambda put: ChannelMaxPool(size).fprop(put(x))


def _bprop(indices: Array, shape: Shape | None = _X.shape) -> Callable[[Any], object]:
    return lambda put: ChannelMaxPool(2).bprop(put(_DY), indices=put(indices), input_shape=shape)


BAD_CALLS = [
    BadCall(ValueError, "kernel_size is 0, but must be at least 1", lambda _: ChannelMaxPool(0)),
    BadCall(TypeError, "stride is 1.5", lambda _: ChannelMaxPool(2, 1.5)),  # type: ignore[arg-type]
    BadCall(ValueError, "kernel_size is 5, but must be at most the sides of x, 4 x 4", _fprop(5, _X)),
    BadCall(ValueError, "must have at least one channel", _fprop(2, _X[:, :0])),
    BadCall(ValueError, "x has shape .* must be 4-D", _fprop(2, _X[0])),
    BadCall(TypeError, "x has type int16", _fprop(2, _X.astype(np.int16))),
    BadCall(ValueError, "bprop needs indices", lambda put: ChannelMaxPool(2).bprop(put(_DY))),
    BadCall(ValueError, "bprop needs the input's shape", _bprop(_INDICES, None)),
    BadCall(ValueError, "indices holds 0, but each must be in its own window", _bprop(_INDICES * (_INDICES != 2))),
    BadCall(ValueError, "indices holds 47, but", _bprop(_INDICES + 16)),
    BadCall(ValueError, "indices holds -16, but", _bprop(np.where(_INDICES, _INDICES, -16))),
    BadCall(ValueError, r"dy has shape \(1, 2, 2\), but must be \(1, 3, 2\)", _bprop(_INDICES, (1, 2, 6, 4))),
    BadCall(TypeError, "indices has type float32, but must be int32 or int64", _bprop(_DY)),
]


def _sample_cells(case: Case, inputs: Sequence[RepeatedArray]) -> Iterator[Piece]:
    (x,), size, stride = inputs, case.layer.kernel_size, case.layer.stride
    counts = (x.shape[0], *case.layer.op.windows(x.shape).cells)
    for b, row, column in product(*({0, count // 2, count - 1} for count in counts)):
        top, left = row * stride, column * stride
        window = x.crop(slice(b, b + 1), slice(None), slice(top, top + size), slice(left, left + size))
        maximum, index = case.results([window])
        c, r, s = np.unravel_index(index, window.shape[1:])
        yield Piece(0, (b, row, column), maximum)
        yield Piece(1, (b, row, column), (c * x.shape[2] + top + r) * x.shape[3] + left + s)


def _sample_channels(case: Case, inputs: Sequence[RepeatedArray]) -> Iterator[Piece]:
    batch, _, rows, columns = case.keywords["input_shape"]
    dy, indices = (pattern.crop(slice(batch - 1, batch)) for pattern in inputs)
    for c in np.percentile(indices // (rows * columns), (0, 50, 100), method="nearest").tolist():
        plane = case.layer.bprop(
            dy, indices=indices - c * rows * columns, check=False, input_shape=(1, 1, rows, columns)
        )
        yield Piece(0, (batch - 1, c), plane)


def benchmarks_for(layer: ChannelMaxPool, shape: Shape, dtype: str) -> Iterator[Benchmark]:
    def forward(rng: np.random.Generator) -> list[RepeatedArray]:
        return [RepeatedArray.random(rng, shape, dtype)]

    def backward(rng: np.random.Generator) -> list[RepeatedArray]:
        indices = _indices(rng, layer, shape)
        return [RepeatedArray.random(rng, indices.shape, dtype), RepeatedArray.of(indices)]

    text = f"{layer.kernel_size}/{layer.stride} {label(shape, dtype)}"
    yield Benchmark(
        f"{text} fprop", Case(layer, "fprop", text, forward, {"inference": True}, exact=True), sampler=_sample_cells
    )
    # Unchecked, as the layer's own indices are.
    case = Case(layer, "bprop", text, backward, {"check": False, "input_shape": shape}, named=("indices",))
    yield Benchmark(f"{text} bprop", case, sampler=_sample_channels)


def benchmarks() -> Iterator[Benchmark]:
    for (patch_rows, patch_columns, *sides), dtype in benchmark_volumes():
        yield from benchmarks_for(ChannelMaxPool(4), (1, patch_rows * patch_columns, *sides), dtype)


TINY = [pool_case(ChannelMaxPool(2), _X.shape), unpool_case(ChannelMaxPool(2), _X.shape, check=False)]
DECLARATION = Declaration(
    ChannelMaxPool, cases, bad_calls=BAD_CALLS, random_case=random_case, benchmarks=benchmarks, tiny=TINY
)
