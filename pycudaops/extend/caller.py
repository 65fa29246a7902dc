"""Runs an `Op` on any library's arrays: `out = alpha * result + beta * out`, on the host or on a device."""

import operator
import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.arguments import Checker
from pycudaops.core.elements import Array, Shape, accumulator_type, is_float
from pycudaops.core.errors import name_owner
from pycudaops.core.plan import Buffer
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.definition import Definition
from pycudaops.extend.halves import Halves
from pycudaops.extend.interface import infer_results, interface_of
from pycudaops.extend.planner import build_plan
from pycudaops.runtime.arrays import library_of, view
from pycudaops.runtime.arrays.base import ArrayLibrary, Traits, common_device, distinct_streams
from pycudaops.runtime.device import Allocator, BoundPlan, Device

_CHECKED_CALLS = 256  # kept by each caller
_PLANNED_LENGTHS = 4  # After this many, the length of a batch is taken to change from call to call.
_ABSENT: Any = (None, 0, 0, None, None)  # the `View` of an optional input that is left out


class Checked(NamedTuple):
    """What follows from the traits of a call's arrays."""

    input_shape: Shape  # of the first input
    new: Sequence[Allocator]  # for the results that are not given. On the host, each gives its NumPy array second.
    pairs: Sequence[tuple[int, int]]  # an array that is written, and another that it could overlap
    device: Device | None  # None on the host
    queue: BoundPlan | None  # None if there is nothing to write
    more_streams: tuple[int, ...]  # those of the new results, unless that is the first array's
    must_wait: bool


class Caller:
    """Errors begin with `owner`. With `result_shape`, calls are refused unless the first result has that shape.

    The callers of one layer share `loaded`, which is for `Device.bind`.
    """

    def __init__(
        self,
        op: Definition,
        owner: str,
        result_shape: Shape | None = None,
        loaded: dict[Any, Any] | None = None,
        *,
        is_kept_by_op: bool = False,
    ) -> None:
        # If each held the other, a dropped op's plans would stay until the cycle collector runs.
        self._get_op: Callable[[], Any] = weakref.ref(op) if is_kept_by_op else lambda: op
        self.interface, self._owner, self._result_shape = interface_of(type(op)), owner, result_shape
        self.loaded = {} if loaded is None else loaded
        inputs, outs, results = self.interface.inputs, self.interface.outs, self.interface.results
        self._names = (*inputs, *(["out"] if len(outs) == 1 else (f"out[{i}]" for i in range(len(outs)))))
        self._written = [self.interface.arrays.index(name) for name in results]
        self._roles = [
            (name, i in self._written, name in self.interface.optional) for i, name in enumerate(self._names)
        ]
        self._pick_results, self._out_count = operator.itemgetter(*self._written), len(outs)
        self._checked: dict[tuple[bool, tuple[Traits, ...]], Checked] = {}
        self._halves: dict[tuple[Any, ...], Halves] = {}
        self._lengths: dict[tuple[Any, ...], int] = {}  # how many have been planned for each kind of batch

    @property
    def op(self) -> Definition:
        op: Definition = self._get_op()
        return op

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
            checked = self._checked.get(key) or self._in_halves(*key) or self._check(*key)
            input_shape, new, pairs, device, queue, more_streams, must_wait = checked

            for i, j in pairs:
                if device is None:
                    if np.shares_memory(data[i], data[j]):
                        self._refuse_overlap(i, j, _coincide(data[i], data[j]))
                elif addresses[i] < ends[j] and addresses[j] < ends[i]:
                    self._refuse_overlap(i, j, (addresses[i], ends[i]) == (addresses[j], ends[j]))
            if guard:
                guard()
            if device is None:
                for allocate in new:
                    array, values = allocate(None)
                    arrays, data = (*arrays, array), (*data, values)
                self._call_on_host(data, alpha, beta, scalars)
                return self._pick_results(arrays), input_shape

            for allocate in new:
                array, address = allocate(arrays[0])
                arrays += (array,)
                addresses += (address,)
            if queue:
                streams += more_streams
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

    def known_queue(self, x: Traits) -> BoundPlan | Halves | None:
        """Return what an earlier call has launched, if it gave only an array with these traits and did not blend."""
        checked = self._checked.get((False, (x,)))
        return checked.queue if checked else self._halves.get(_but_for_length(x))

    def _in_halves(self, blends: bool, given: tuple[Any, ...]) -> Checked | None:
        x, library = given[0], given[0].library
        if blends or len(given) > 1 or x.device is None or self._result_shape or not self.op._is_batch(x.shape):
            return None
        if (halves := self._halves.get(kind := _but_for_length(x))) is None:
            if len(self._halves) + len(self._lengths) >= _CHECKED_CALLS:
                self._halves.clear()
                self._lengths.clear()
            lengths = self._lengths[kind] = self._lengths.get(kind, 0) + 1
            if lengths <= _PLANNED_LENGTHS:
                return None
            results = infer_results(self.op, [ArraySpec(x.shape, x.dtype, self._names[0])])
            halves = self._halves[kind] = Halves(x, results, bind=lambda given: self._check(False, given).queue)
        if (queue := halves.queue(count := x.shape[0])) is None:
            halves.start_over(count)
            return None
        new = [library.allocator(x.device, (count, *shape), dtype) for shape, dtype in halves.results]
        return Checked(x.shape, new, (), x.device, queue, () if library.has_current_stream else (0,), library.must_wait)

    def _check(self, blends: bool, given: tuple[Any, ...]) -> Checked:
        """`given` has the `Traits` of each array, or None for an optional one that is left out."""
        first, count, library = given[0], len(given), given[0].library
        specs = [each and ArraySpec(each.shape, each.dtype, name) for each, name in zip(given, self._names)]  # noqa: B905
        results = infer_results(self.op, specs[: len(self.interface.inputs)])
        self._check_results(results, specs, given, blends)
        new, pairs, must_wait, owner = [], [], library.must_wait, first.device
        for slot, result in zip(self._written, results):  # noqa: B905
            if slot >= count:
                new.append(result)
            elif result.size:
                pairs += [
                    (slot, j)
                    for j, spec in enumerate(specs)
                    if spec and spec.size and (j < slot or j not in self._written)
                ]
        if count > 1:
            self._require_one_side(given)
            present = [each for each in given if each]
            must_wait, owner = any(each.library.must_wait for each in present), common_device(present)

        if library.on_host:
            allocators: list[Allocator] = [partial(_allocate_on_host, library, spec) for spec in new]
            checked = Checked(first.shape, allocators, pairs, None, None, (), False)
        else:
            device, queue = owner or library.default_device(), None
            if any([result.size for result in results]):  # noqa: C419 (this is the faster way)
                plan = build_plan(self.op, self._buffers(given, new), blends, device.limits)
                queue = device.bind(plan, library.scratch, self.loaded)
            allocators = [library.allocator(device, spec.shape, spec.dtype) for spec in new]
            more_streams = (0,) if new and not library.has_current_stream else ()
            checked = Checked(first.shape, allocators, pairs, device, queue, more_streams, must_wait)
            if owner is None:
                return checked  # The default device can differ next time.
        if len(self._checked) >= _CHECKED_CALLS:
            self._checked.clear()
        self._checked[blends, given] = checked
        return checked

    def _require_one_side(self, given: tuple[Any, ...]) -> None:
        sides = {each.library.on_host: name for each, name in zip(given, self._names, strict=False) if each}
        if len(sides) > 1:
            raise TypeError(
                f"{sides[True]} is on the host and {sides[False]} is on a device, but they must be on the same side. "
                "Copy one, for example with gpuarray.to_gpu(), .get(), .cuda() or .cpu()"
            )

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

    def _buffers(self, given: Sequence[Any], new: Sequence[ArraySpec]) -> list[Buffer | None]:
        names = self.interface.arrays
        buffers = [each and Buffer(each, slot, 0, each.alignment, names[slot]) for slot, each in enumerate(given)]
        return buffers + [Buffer(spec, slot, name=names[slot]) for slot, spec in enumerate(new, len(given))]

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


def _but_for_length(x: Traits) -> tuple[Any, ...]:
    return x.shape[1:], x.dtype, x.library, x.device, x.alignment


def _allocate_on_host(library: ArrayLibrary, spec: ArraySpec, _: None) -> tuple[Any, Any]:
    return (array := library.empty(spec.shape, spec.dtype)), view(array, "out").data


def _coincide(a: Array, b: Array) -> bool:
    """Whether two arrays are the same elements in the same order."""
    return (a.ctypes.data, a.shape, a.strides) == (b.ctypes.data, b.shape, b.strides)
