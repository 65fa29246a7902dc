"""Checks of calls that are too large for NumPy: the inputs are patterns, and pieces of the result are compared."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import Case, ceil_div, random_array
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.compare import Mismatch, compare, generator_for

_PERIOD = 1_048_573  # a prime, so that it is in step with no axis


@dataclass(frozen=True)
class RepeatedArray:
    """An array whose flat elements are `block` over and over."""

    shape: Shape
    block: Array

    @classmethod
    def random(cls, rng: np.random.Generator, shape: Shape, dtype: str) -> "RepeatedArray":
        return cls(shape, random_array(rng, (min(_PERIOD, prod(shape)),), dtype))

    @classmethod
    def of(cls, array: Array) -> "RepeatedArray":
        return cls(array.shape, array.reshape(-1))

    def crop(self, *spans: slice) -> Array:
        axes = [np.arange(size)[span] for size, span in zip(self.shape, (*spans, *[slice(None)] * 4), strict=False)]
        flat = sum(axis * prod(self.shape[n + 1 :]) for n, axis in enumerate(np.ix_(*axes)))
        part: Array = self.block[flat % self.block.size]
        return part

    def upload(self, gpu: Gpu) -> Any:
        return gpu.window(gpu.upload(self.block, ceil_div(prod(self.shape), self.block.size)), 0, self.shape)


class Piece(NamedTuple):
    """What result number `result` must hold, from `start` of its leading axes."""

    result: int
    start: Shape
    expected: Array


Sampler = Callable[[Case, Sequence[RepeatedArray]], Iterable[Piece]]


def sample_patches(reach: int, case: Case, inputs: Sequence[RepeatedArray]) -> Iterator[Piece]:
    """Give whole maps at the corners and in the middle, of a layer that looks at most `reach` patches away."""
    lower = case.keywords.get("input_shape") or min(pattern.shape for pattern in inputs)
    corners = product((0, lower[0] - 1), (0, lower[1] - 1))
    for patch in (*corners, (lower[0] // 2, lower[1] // 2)):
        spans = [(max(at - reach, 0), min(at + reach + 1, size)) for at, size in zip(patch, lower, strict=False)]
        crops = [
            pattern.crop(
                *(slice(a, b + own - size) for (a, b), own, size in zip(spans, pattern.shape, lower, strict=False))
            )
            for pattern in inputs
        ]
        shape = {"input_shape": (*(b - a for a, b in spans), *lower[2:])} if "input_shape" in case.keywords else {}
        for number, result in enumerate(replace(case, keywords={**case.keywords, **shape}).results(crops)):
            yield Piece(number, patch, result[patch[0] - spans[0][0], patch[1] - spans[1][0], ...])


def check_samples(case: Case, sampler: Sampler) -> tuple[list[Any], list[Any]]:
    """Run a case whose inputs are patterns on the GPU, and return its inputs and results there."""
    gpu, inputs = Gpu.default(), case.inputs(generator_for(case))
    arrays = [pattern.upload(gpu) for pattern in inputs]
    results = case.bind(arrays, () if case.in_place is None else [arrays[case.in_place]])()
    outs = list(results) if isinstance(results, tuple) else [results]
    for number, index, expected in sampler(case, inputs):
        out = outs[number]
        start = int(np.ravel_multi_index(index, out.shape[: len(index)])) * prod(out.shape[len(index) :])
        try:
            piece = gpu.window(out, start, (expected.size,))
            compare(gpu.download(piece).reshape(expected.shape), expected, case.exact)
        except Mismatch as error:
            raise Mismatch(f"from {index} of result {number}, {error}") from None
    return arrays, outs
