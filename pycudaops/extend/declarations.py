"""What a layer declares for the tests, the self-test and the benchmark."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)
import numpy as np

from pycudaops.core.elements import Array, Shape

Peer = Callable[..., Callable[[], Any]]
"""Takes the `torch` module and a case's inputs as tensors, and returns a call that computes its first result."""


@dataclass(frozen=True)
class Case:
    """One call of a layer's method, or of an op's `__call__`. `inputs` makes its arrays from a random generator."""

    layer: Any
    method: str
    description: str
    inputs: Callable[[np.random.Generator], Sequence[Any]]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    offsets: tuple[int, int] = (0, 0)  # elements by which the inputs, and the result, miss alignment
    exact: bool = False  # whether the result is copied, and so must match to the bit
    named: tuple[str, ...] = ()  # the keywords that the last arrays are passed by
    in_place: int | None = None  # the input that the result replaces
    repeatable: bool = True  # whether every run gives the same bits, which sums by atomics do not
    tolerance: float | None = None  # relative to the terms that a result sums, for less exact arithmetic such as TF32

    def bind(self, arrays: Sequence[Any], outs: Sequence[Any] = (), without: str = "") -> Callable[[], Any]:
        """Return this call on `arrays`, into `outs` if there are any, and leaving out one keyword."""
        method, positional = getattr(self.layer, self.method), len(arrays) - len(self.named)
        if outs and self.in_place is not None:
            arrays = [outs[0] if i == self.in_place else array for i, array in enumerate(arrays)]
        keywords = {name: value for name, value in self.keywords.items() if name != without}
        keywords |= dict(zip(self.named, arrays[positional:], strict=True))
        if outs and "out" in inspect.signature(method).parameters:
            keywords["out"] = outs[0] if len(outs) == 1 else tuple(outs)
        return partial(method, *arrays[:positional], **keywords)

    def results(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Return the results on `arrays`, in new arrays and so without `beta`."""
        outs = () if self.in_place is None else [copy.copy(arrays[self.in_place])]
        results = self.bind(arrays, outs, without="beta")()
        return results if isinstance(results, tuple) else (results,)

    def result_names(self, count: int) -> Sequence[str]:
        op = getattr(self.layer, "op", self.layer)
        names = getattr(getattr(op, "gradient", None) if self.method == "bprop" else op, "results", ())
        return names if len(names) == count else [f"result {i}" for i in range(count)]

    def __str__(self) -> str:
        extras = [f"{name}={value}" for name, value in self.keywords.items()]
        offsets = f" at offsets {self.offsets}" if any(self.offsets) else ""
        return f"{self.layer!r}.{self.method}({', '.join([self.description, *extras])}){offsets}"


@dataclass(frozen=True)
class BadCall:
    """A call that must raise `error`, with a message that matches. It is given a function that uploads arrays."""

    error: type[Exception]
    message: str
    call: Callable[[Callable[[Array], Any]], object]


@dataclass(frozen=True)
class Benchmark:
    """A row that is timed beside the floor: `case` with its batch repeated along the first axis.

    A layer whose result would not repeat has a `sampler`, and `case` is then at its full size.
    """

    label: str
    case: Case
    repeats: int = 1
    peers: Mapping[str, Peer] = field(default_factory=dict)
    sampler: Callable[..., Any] | None = None
    following: Sequence["Benchmark"] = ()  # whose calls are timed together with this one


@dataclass(frozen=True)
class Declaration:
    """`cases`, `benchmarks` and `timings` are functions, so that importing a declaration costs nothing."""

    layer: type
    cases: Callable[[], Iterable[Case]]
    _: KW_ONLY
    bad_calls: Sequence[BadCall] = ()
    random_case: Callable[[int], Case] | None = None  # from a seed
    benchmarks: Callable[[], Iterable[Benchmark]] = tuple
    tiny: Sequence[Case] = ()  # calls so small that they measure the host's time
    check_gradient: bool = True  # False for one that is meant to differ from the derivative, as a quantiser's is
    timings: Callable[[], Iterable[Mapping[str, Any]]] = tuple  # a table that it measures itself, row by row


def random_array(rng: np.random.Generator, shape: Shape, dtype: str) -> Array:
    """Return normal values of a floating type, or small ones of any other."""
    if np.dtype(dtype).kind in "biu":
        return rng.integers(2 if dtype == "bool" else 127, size=shape).astype(dtype)
    return rng.standard_normal(shape, np.float64 if dtype == "float64" else np.float32).astype(dtype, copy=False)
