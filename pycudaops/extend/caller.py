"""Runs an `Op` on any library's arrays: `out = alpha * result + beta * out`, on the host or on a device."""

import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pycudaops.core.arguments import Checker
from pycudaops.core.elements import Array, Shape, accumulator_type, is_float
from pycudaops.core.errors import name_owner
from pycudaops.core.plan import Buffer
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.interface import infer_results, interface_of
from pycudaops.extend.planner import build_plan
from pycudaops.runtime.arrays import library_of, view
from pycudaops.runtime.arrays.base import Traits, common_device, distinct_streams, traits_of
from pycudaops.runtime.device import BoundPlan, Device

if TYPE_CHECKING:
    from pycudaops.extend.op import Op

_CHECKED_CALLS = 256  # kept by each caller
_ABSENT: Any = (None, 0, 0, None, None)  # the `View` of an optional input that is left out


class _Checked(NamedTuple):
    """What follows from the traits of a call's arrays."""

    input_shape: Shape  # of the first input
    new: tuple[ArraySpec, ...]  # the results to allocate
    pairs: tuple[tuple[int, int], ...]  # an array that is written, and another that it could overlap
    device: Device | None = None  # None on the host
    queue: BoundPlan | None = None  # None if there is nothing to write
    must_wait: bool = False


class Caller:
    """Errors begin with `owner`. With `result_shape`, calls are refused unless the first result has that shape."""

    def __init__(self, op: "Op", owner: str, result_shape: Shape | None = None) -> None:
        self.op, self.interface, self._owner, self._result_shape = op, interface_of(type(op)), owner, result_shape
        inputs, outs, results = self.interface.inputs, self.interface.outs, self.interface.results
        self._names = (*inputs, *(["out"] if len(outs) == 1 else (f"out[{i}]" for i in range(len(outs)))))
        self._written = [self.interface.arrays.index(name) for name in results]
        self._roles = [
            (name, i in self._written, name in self.interface.optional) for i, name in enumerate(self._names)
        ]
        self._pick_results, self._out_count = operator.itemgetter(*self._written), len(outs)
        self._checked: dict[tuple[bool, tuple[Traits, ...]], _Checked] = {}

    def bind(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the inputs and the scalars of a call in their order, given Python's positional and named arguments."""
        names = self.interface.inputs
        if len(inputs) == len(names) and not named and not self.interface.scalars:
            return inputs, ()
        try:
            if len(inputs) > len(names):
                raise TypeError(f"it gets {len(inputs)} arrays, but takes {', '.join(names)}")
            rest = names[len(inputs) :]
            if missing := [name for name in rest if name not in named and name not in self.interface.optional]:
                raise TypeError(f"the array {missing[0]} is missing")
            scalars = self.interface.bind_scalars({name: value for name, value in named.items() if name not in rest})
            for name, value in scalars.items():
                if not isinstance(value, float | int | Real):
                    raise TypeError(f"{name} is {value!r}, but must be a real number")
        except TypeError as error:
            name_owner(error, self._owner)
            raise
        return (*inputs, *map(named.get, rest)), tuple(scalars.values())

    def call(
        self,
        arrays: tuple[Any, ...],
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        scalars: tuple[Any, ...] = (),
        guard: Callable[[], None] | None = None,
    ) -> tuple[Any, Shape]:
        """Return the result for the inputs in `arrays`, or a tuple of results, and the shape of the first input.

        Calls on small arrays spend their time here, so all that can be is left to the first one with the same traits.
        `guard` runs after those checks and before anything is written, to refuse the inputs for what they hold.
        """
        try:
            if type(alpha) is not float or type(beta) is not float:
                alpha, beta = Checker(self._owner).real("alpha", alpha), Checker(self._owner).real("beta", beta)
            if out is not None:
                arrays += (out,) if self._out_count == 1 else self._several_outs(out)
            elif beta:
                raise ValueError(f"beta is {beta}, but must be 0 when there is no `out` to add to")

            views = []
            for array, (name, written, optional) in zip(arrays, self._roles):  # noqa: B905 (`strict` takes time)
                if written:
                    views.append(library_of[type(array)].view_output(array, name))
                else:
                    views.append(_ABSENT if optional and array is None else library_of[type(array)].view(array, name))
            traits, addresses, ends, streams, data = zip(*views)  # noqa: B905
            key = alpha != 1.0 or beta != 0.0, traits
            input_shape, new, pairs, device, queue, must_wait = self._checked.get(key) or self._check(*key)

            for i, j in pairs:
                if device is None:
                    if np.shares_memory(data[i], data[j]):
                        self._refuse_overlap(i, j, _coincide(data[i], data[j]))
                elif addresses[i] < ends[j] and addresses[j] < ends[i]:
                    self._refuse_overlap(i, j, (addresses[i], ends[i]) == (addresses[j], ends[j]))
            if guard:
                guard()
            for spec in new:
                arrays += (traits[0].library.empty(device, spec.shape, spec.dtype),)
                _, address, _, stream, values = view(arrays[-1], "out")
                addresses, streams, data = (*addresses, address), (*streams, stream), (*data, values)

            if device is None:
                self._call_on_host(data, alpha, beta, scalars)
            elif queue:
                streams = streams[:1] if streams.count(streams[0]) == len(streams) else distinct_streams(streams)
                queue(addresses + (alpha, beta) + scalars, streams)  # noqa: RUF005 (this is the faster way)
                if must_wait:
                    device.wait(streams[0])  # Until then, `data` keeps the borrowed arrays.
        except (ValueError, TypeError) as error:
            name_owner(error, self._owner)
            raise
        except (struct.error, OverflowError) as error:
            given = dict(zip(("alpha", "beta", *self.interface.scalars), (alpha, beta, *scalars), strict=True))
            raise ValueError(
                f"{self._owner}: one of {given} does not fit the kernel's type for it ({error})"
            ) from error
        return self._pick_results(arrays), input_shape

    def _several_outs(self, out: Any) -> tuple[Any, ...]:
        if not isinstance(out, tuple | list) or len(out) != self._out_count or any(array is None for array in out):
            rules = {0: "None, as the result replaces an input", 2: "a pair of arrays"}
            rule = rules.get(self._out_count, f"a tuple of {self._out_count} arrays")
            raise TypeError(f"out is a {type(out).__name__}, but must be {rule}")
        return tuple(out)

    def _refuse_overlap(self, written: int, other: int, coincide: bool) -> None:
        inputs = self.interface.inputs
        out, name = (
            inputs[written] if written < len(inputs) else "out",
            inputs[other] if other < len(inputs) else "itself",
        )
        if name != self.op.in_place or not coincide:
            rule = f"{name} itself or separate memory" if name == self.op.in_place else "separate memory"
            raise ValueError(f"{out} overlaps {name}, but must be {rule}")

    def _check(self, blends: bool, given: tuple[Any, ...]) -> _Checked:
        """`given` has the `Traits` of each array, or None for an optional one that is left out."""
        first = given[0]
        specs = [
            each and ArraySpec(each.shape, each.dtype, name) for each, name in zip(given, self._names, strict=False)
        ]
        results = infer_results(self.op, specs[: len(self.interface.inputs)])
        self._check_results(results, specs, given, blends)
        new = tuple(result for slot, result in zip(self._written, results, strict=True) if slot >= len(given))
        filled = [slot for slot, spec in enumerate(specs) if spec and spec.size]
        pairs = tuple((i, j) for i in self._written if i in filled for j in filled if j < i or j not in self._written)
        checked, present = _Checked(first.shape, new, pairs), [each for each in given if each]

        sides = {each.library.on_host: name for each, name in zip(given, self._names, strict=False) if each}
        if len(sides) > 1:
            raise TypeError(
                f"{sides[True]} is on the host and {sides[False]} is on a device, but they must be on the same side. "
                "Copy one, for example with gpuarray.to_gpu(), .get(), .cuda() or .cpu()"
            )
        if not first.library.on_host:
            device = (owner := common_device(present)) or first.library.default_device()
            checked = checked._replace(device=device, must_wait=any(each.library.must_wait for each in present))
            if any(result.size for result in results):
                traits = (*given, *(traits_of(spec.shape, spec.dtype, first.library) for spec in new))
                plan = build_plan(self.op, self._buffers(traits), blends, device.limits)
                checked = checked._replace(queue=device.bind(plan, first.library.scratch))
            if owner is None:
                return checked  # The default device can differ next time.
        if len(self._checked) >= _CHECKED_CALLS:
            self._checked.clear()
        self._checked[blends, given] = checked
        return checked

    def _check_results(
        self, results: Sequence[ArraySpec], specs: Sequence[ArraySpec], given: Sequence[Traits], blends: bool
    ) -> None:
        first = specs[0]
        if blends and (len(results) > 1 or not is_float(results[0].dtype)):
            types = " and ".join(str(result.dtype) for result in results)
            raise TypeError(f"{first.name} has type {first.dtype} and gives {types}, but alpha and beta need one float")
        if self._result_shape not in (None, results[0].shape):
            rule = f"{results[0].shape}, as {first.name} has shape {first.shape}"
            raise ValueError(f"input_shape is {self._result_shape}, but must be {rule}")
        for slot, result in zip(self._written, results, strict=True):
            if slot < len(given):
                specs[slot].require_type(result.dtype)
                specs[slot].require_shape(result.shape)
                self._require_writable(slot, given[slot].writable)

    def _require_writable(self, slot: int, writable: bool) -> None:
        if not writable:
            raise ValueError(f"{self._names[slot]} is read-only, but must be writable. Give a copy, or a new array")

    def _buffers(self, traits: Sequence[Any]) -> list[Buffer | None]:
        return [
            each and Buffer(ArraySpec(each.shape, each.dtype, name), slot, alignment=each.alignment)
            for slot, (each, name) in enumerate(zip(traits, self.interface.arrays, strict=True))
        ]

    def _call_on_host(self, arrays: Sequence[Array], alpha: float, beta: float, scalars: tuple[Any, ...]) -> None:
        outs = [arrays[slot] for slot in self._written]
        for slot, out in zip(self._written, outs, strict=True):
            self._require_writable(slot, out.flags.writeable)
        if not any(out.size for out in outs):
            return
        with np.errstate(all="ignore"):  # Infinities and NaN are data, as they are on the device.
            keywords = dict(zip(self.interface.scalars, scalars, strict=True))
            computed = self.op.reference(*arrays[: len(self.interface.inputs)], **keywords)
            results = list(map(np.asarray, computed if len(outs) > 1 else [computed]))
            if (shapes := [result.shape for result in results]) != (wanted := [out.shape for out in outs]):
                raise ValueError(f"reference returned the shapes {shapes}, but infer gives {wanted}")
            for out, result in zip(outs, results, strict=True):
                if alpha != 1 or beta:
                    result = alpha * result.astype(accumulator_type(out.dtype))
                if beta:
                    result += beta * out.astype(accumulator_type(out.dtype))
                out[...] = result


def _coincide(a: Array, b: Array) -> bool:
    """Whether two arrays are the same elements in the same order."""
    return (a.ctypes.data, a.shape, a.strides) == (b.ctypes.data, b.shape, b.strides)
