"""Runs one case on devices, between guard values, and compares every element with the NumPy reference's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import Case, random_array
from pycudaops.runtime.device import Device
from pycudaops.testing.checks.compare import Mismatch, compare, generator_for, poison
from pycudaops.testing.checks.terms import Terms

GUARD = 0xA5
_GUARD_ELEMENTS = 128


def _fence(data: Array, before: int, after: int) -> Array:
    guards = [np.full(count * data.itemsize, GUARD, np.uint8).view(data.dtype) for count in (before, after)]
    return np.concatenate([guards[0], data.reshape(-1), guards[1]])


class _Fenced:
    """An array on a device, with `before` and `after` guard elements."""

    def __init__(self, device: Device, data: Array, before: int, after: int) -> None:
        self._device, self._guards = device, (before, after)
        self._whole = device.upload(_fence(data, before, after))
        self.array = device.window(self._whole, before, data.shape)

    def holds(self, data: Array) -> bool:
        return self._device.download(self._whole).tobytes() == _fence(data, *self._guards).tobytes()


class Trial:
    """A case with its inputs and expected results. A result that the case does not want is None."""

    def __init__(self, case: Case) -> None:
        self._case, rng = case, generator_for(case)
        self.inputs = inputs = case.inputs(rng)
        self._expected, self._terms = case.results(inputs), Terms(case, inputs)
        self._names = case.result_names(len(self._expected))
        self._initial = [None if result is None else poison(result) for result in self._expected]
        if case.in_place is not None:
            self._initial = [inputs[case.in_place]]
        if case.keywords.get("beta"):
            self._initial = [None if y is None else random_array(rng, y.shape, y.dtype.name) for y in self._expected]
            self._expected = tuple(None if before is None else before.copy() for before in self._initial)
            case.bind(inputs, self._expected)()
        self._bits: list[bytes] | None = None

    def run(self, device: Device) -> float:
        """Return the worst error, as a share of the tolerance."""
        case, (input_offset, result_offset) = self._case, self._case.offsets
        # Inputs end where their allocations do, so that a memory checker sees any read past them.
        inputs = [None if data is None else _Fenced(device, data, input_offset, 0) for data in self.inputs]
        guards = _GUARD_ELEMENTS + result_offset, _GUARD_ELEMENTS
        outs = [None if data is None else _Fenced(device, data, *guards) for data in self._initial]
        case.bind([each and each.array for each in inputs], [each and each.array for each in outs])()

        for number, (fenced, data) in enumerate(zip(inputs, self.inputs, strict=True), 1):
            if fenced and not fenced.holds(data):
                raise Mismatch(f"input {number} was overwritten")
        worst, bits = 0.0, []
        for number, (out, name, expected) in enumerate(zip(outs, self._names, self._expected, strict=True)):
            if out:
                if not out.holds(result := device.download(out.array)):
                    raise Mismatch(f"a guard value beside {name} was overwritten")
                worst = max(worst, self._compare(number, result, expected))
                bits.append(result.tobytes())
        if case.repeatable and self._bits not in (None, bits):
            raise Mismatch("two runs gave different bits. If it sums by atomics, declare it with repeatable=False")
        self._bits = bits
        return worst

    def forget_bits(self) -> None:
        """The next run need not give the same bits as the last."""
        self._bits = None

    def _compare(self, number: int, result: Array, expected: Any) -> float:
        case, slack = self._case, partial(self._terms.slack, number, result.dtype)
        return compare(result, expected, case.exact, name=self._names[number], tolerance=case.tolerance, slack=slack)


def check_case(case: Case, devices: Sequence[Device]) -> float:
    """Run `case` on each device, and return the worst error."""
    return max(map(Trial(case).run, devices))
