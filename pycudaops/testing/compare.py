"""Runs one case on a device, and compares every element with the NumPy definition's."""

import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from pycudaops.core.elements import Array, Shape, sum_type
from pycudaops.testing.cases import Case, random_array

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""Both relative and absolute."""

_GUARD_BYTES = 256
_GUARD = 0xA5


class Mismatch(Exception):
    """A kernel disagrees with the definition."""


class Device(Protocol):
    """`pycudaops.runtime.gpuarrays`, or an `Emulator`."""

    def upload(self, host: Array) -> Any: ...

    def download(self, array: Any) -> Array: ...

    def window(self, array: Any, start: int, shape: Shape) -> Any: ...


def compare(actual: Array, expected: Array, exact: bool = False) -> float:
    """Return the largest error, as a share of what the type's tolerance allows. NaN matches only NaN."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}")
    bits = f"u{actual.itemsize}"
    differs = np.flatnonzero(actual.view(bits) != expected.view(bits))
    wide = sum_type(actual.dtype)
    got, wanted = actual.reshape(-1)[differs].astype(wide), expected.reshape(-1)[differs].astype(wide)
    if exact:
        errors = np.full(differs.size, np.inf)
    else:
        with np.errstate(all="ignore"):
            errors = np.abs(got - wanted) / (TOLERANCES[actual.dtype.name] * (1 + np.abs(wanted)))
        errors[np.isnan(got) & np.isnan(wanted)] = 0
    if (wrong := differs[~(errors <= 1)]).size:
        index = tuple(map(int, np.unravel_index(wrong[0], actual.shape)))
        raise Mismatch(f"element {index} is {actual[index]}, expected {expected[index]} ({wrong.size} are wrong)")
    return float(errors.max(initial=0))


def generator_for(case: Case) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(str(case).encode()))


def poison(like: Array) -> Array:
    """Return an array of all-ones bits: NaN in every floating type."""
    return np.full(like.nbytes, 0xFF, np.uint8).view(like.dtype).reshape(like.shape)


def _fence(data: Array, before: int, after: int) -> Array:
    guards = [np.full(count * data.itemsize, _GUARD, np.uint8).view(data.dtype) for count in (before, after)]
    return np.concatenate([guards[0], data.reshape(-1), guards[1]])


def check_case(case: Case, devices: Sequence[Device]) -> float:
    """Run `case` on each device, into an output between guard values, and return the worst error."""
    rng, call = generator_for(case), getattr(case.layer, case.method)
    inputs = case.inputs(rng)
    expected = call(*inputs, **{name: value for name, value in case.keywords.items() if name != "beta"})
    initial = poison(expected)
    if case.keywords.get("beta"):
        initial = random_array(rng, expected.shape, expected.dtype.name)
        expected = call(*inputs, out=initial.copy(), **case.keywords)

    guard = _GUARD_BYTES // expected.itemsize
    in_start, out_start = case.offsets[0], guard + case.offsets[1]
    # Inputs end where their allocations do, so that a memory checker sees any read past them.
    fenced_inputs = [_fence(data, in_start, 0) for data in inputs]
    results = []
    for device in devices:
        buffers, out_buffer = (
            list(map(device.upload, fenced_inputs)),
            device.upload(_fence(initial, out_start, guard)),
        )
        arrays = [device.window(buffer, in_start, data.shape) for buffer, data in zip(buffers, inputs, strict=True)]
        call(*arrays, out=device.window(out_buffer, out_start, expected.shape), **case.keywords)

        after = device.download(out_buffer)
        results.append(after[out_start:-guard].reshape(expected.shape))
        if after.tobytes() != _fence(results[-1], out_start, guard).tobytes():
            raise Mismatch("a guard value beside the output was overwritten")
        if [device.download(buffer).tobytes() for buffer in buffers] != [data.tobytes() for data in fenced_inputs]:
            raise Mismatch("an input was overwritten")
    worst = max(compare(result, expected, case.exact) for result in results)
    if len({result.tobytes() for result in results}) > 1:
        raise Mismatch("two runs gave different bits")
    return worst
