"""Runs one case on a device, and compares every element with the NumPy reference's."""

import zlib
from collections.abc import Sequence

import numpy as np

from pycudaops.core.elements import Array, accumulator_type, is_float
from pycudaops.extend import Case, random_array
from pycudaops.runtime.device import Device

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
"""Both relative and absolute."""

_GUARD_ELEMENTS = 128
_GUARD = 0xA5


class Mismatch(Exception):
    """A kernel disagrees with the reference."""


def compare(actual: Array, expected: Array, exact: bool = False) -> float:
    """Return the largest error, as a share of what the type's tolerance allows. NaN matches only NaN."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}")
    bits = f"u{actual.itemsize}"
    differs = np.flatnonzero(actual.view(bits) != expected.view(bits))
    wide = accumulator_type(actual.dtype)
    got, wanted = actual.reshape(-1)[differs].astype(wide), expected.reshape(-1)[differs].astype(wide)
    if exact or not is_float(actual.dtype):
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
    """Run `case` on each device, into outputs between guard values, and return the worst error."""
    rng = generator_for(case)
    inputs = case.inputs(rng)
    expected = case.results(inputs)
    initial = list(map(poison, expected)) if case.in_place is None else [inputs[case.in_place]]
    if case.keywords.get("beta"):
        initial = [random_array(rng, result.shape, result.dtype.name) for result in expected]
        expected = tuple(before.copy() for before in initial)
        case.bind(inputs, expected)()

    # Inputs end where their allocations do, so that a memory checker sees any read past them.
    layout = [(data, case.offsets[0], 0) for data in inputs]
    layout += [(data, _GUARD_ELEMENTS + case.offsets[1], _GUARD_ELEMENTS) for data in initial]
    runs = []
    for device in devices:
        buffers = [device.upload(_fence(*place)) for place in layout]
        arrays = [
            device.window(buffer, start, data.shape) for buffer, (data, start, _) in zip(buffers, layout, strict=True)
        ]
        case.bind(arrays[: len(inputs)], arrays[len(inputs) :])()

        results = list(map(device.download, arrays[len(inputs) :]))
        for buffer, data, (_, start, guard) in zip(buffers, [*inputs, *results], layout, strict=True):
            if device.download(buffer).tobytes() != _fence(data, start, guard).tobytes():
                raise Mismatch(
                    "a guard value beside an output was overwritten" if guard else "an input was overwritten"
                )
        runs.append(results)
    worst = max(compare(*pair, case.exact) for results in runs for pair in zip(results, expected, strict=True))
    if case.repeatable and len({b"".join(result.tobytes() for result in results) for results in runs}) > 1:
        raise Mismatch("two runs gave different bits")
    return worst
