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
from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import Array, Shape, accumulator_type, is_float
from pycudaops.core.errors import name_owner
from pycudaops.core.plan import Buffer
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.definition import Definition
from pycudaops.extend.derivatives import Unwanted, derivatives_of
from pycudaops.extend.interface import Interface, infer_results, interface_of
from pycudaops.extend.planner import build_plan
from pycudaops.runtime.arrays import library_of, view
from pycudaops.runtime.arrays.base import ArrayLibrary, Traits, common_device, distinct_streams
from pycudaops.runtime.device import Allocator, BoundPlan, Device

KEPT_SHAPES = 4096
"""How many different calls of one op are remembered with their plans. Each takes a few kilobytes."""

_ABSENT: Any = (None, 0, 0, None, None)  # the `View` of an array that is None
_PLAIN_NUMBERS = {float, int, bool}


class Owner:
    """What the callers of one layer, or of one PyTorch operator, share. Their errors begin with its `name`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.loaded: dict[Any, Any] = {}  # for `Device.bind`
        self.has_checked_gradient = False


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
    """The results that are `unwanted` are None. With `result_shape`, the first result must have that shape.

    A gradient op is given the `interface` that it has as one, where more of its inputs may be optional.
    """

    def __init__(
        self,
        op: Definition,
        owner: Owner,
        interface: Interface | None = None,
        unwanted: Unwanted = (),
        result_shape: Shape | None = None,
        *,
        is_kept_by_op: bool = False,
    ) -> None:
        # If each held the other, a dropped op's plans would stay until the cycle collector runs.
        self._get_op: Callable[[], Any] = weakref.ref(op) if is_kept_by_op else lambda: op
        self.interface = interface = interface or interface_of(type(op))
        self._owner, self._unwanted, self._result_shape = owner, unwanted, result_shape
        self._roles, self._pick_results = interface.roles, operator.itemgetter(*interface.written)
        self._checked = BoundedCache[tuple[bool, tuple[Traits | None, ...]], Checked](KEPT_SHAPES)
        self.needs_no_binding = None if interface.scalars else len(interface.inputs)
        """A call of this many positional arguments, and no others, may go straight to `call`."""

    def bind(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the inputs and the scalars of a call in their order, given Python's positional and named arguments."""
        interface = self.interface
        try:
            if len(inputs) != len(interface.inputs):
                inputs, named = self._bind_inputs(inputs, named)
            if not (named or interface.scalars):
                return inputs, ()
            scalars = interface.bind_scalars(named)
            if not _PLAIN_NUMBERS.issuperset(map(type, scalars.values())):  # `isinstance` takes longer than a launch.
                for name, value in scalars.items():
                    if not isinstance(value, Real):
                        raise TypeError(f"{name} is {value!r}, but must be a real number")
        except TypeError as error:
            name_owner(error, self._owner.name)
            raise
        return inputs, tuple(scalars.values())

    def _bind_inputs(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return all the inputs, and the named arguments that are left."""
        names, left = self.interface.inputs, dict(named)
        if len(inputs) > len(names):
            raise TypeError(f"it gets {len(inputs)} arrays, but takes {', '.join(names)}")
        for name in names[len(inputs) :]:
            if name not in left and name not in self.interface.optional:
                raise TypeError(f"the array {name} is missing")
            inputs += (left.pop(name, None),)
        return inputs, left

    def call(
        self,
        arrays: tuple[Any, ...],
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        scalars: tuple[Any, ...] = (),
    ) -> tuple[Any, Shape]:
        """Return the result for the inputs in `arrays`, or a tuple of results, and the shape of the first input.

        Calls on small arrays spend their time here, so all that can be is left to the first one with the same traits.
        """
        try:
            if type(alpha) is not float or type(beta) is not float:
                check = Checker(self._owner.name)
                alpha, beta = check.real("alpha", alpha), check.real("beta", beta)
            if out is not None:
                arrays += (out,) if len(self.interface.outs) == 1 else self._several_outs(out)
            elif beta:
                raise ValueError(f"beta is {beta}, but must be 0 when there is no `out` to add to")

            views = []
            for array, (name, written, optional) in zip(arrays, self._roles):  # noqa: B905 (`strict` takes time)
                if optional and array is None:
                    views.append(_ABSENT)
                elif written:
                    views.append(library_of[type(array)].view_output(array, name))
                else:
                    views.append(library_of[type(array)].view(array, name))
            traits, addresses, ends, streams, data = zip(*views)  # noqa: B905
            blends = alpha != 1.0 or beta != 0.0
            checked = self._checked.get((blends, traits)) or self._check(blends, traits)
            input_shape, new, pairs, device, queue, more_streams, must_wait = checked

            for i, j in pairs:
                if device is None:
                    if np.shares_memory(data[i], data[j]):
                        self._refuse_overlap(i, j, _coincide(data[i], data[j]))
                elif addresses[i] < ends[j] and addresses[j] < ends[i]:
                    self._refuse_overlap(i, j, (addresses[i], ends[i]) == (addresses[j], ends[j]))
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
            name_owner(error, self._owner.name)
            raise
        except (struct.error, OverflowError) as error:
            given = dict(zip(("alpha", "beta", *self.interface.scalars), (alpha, beta, *scalars), strict=True))
            cause = f"one of {given} does not fit the kernel's type for it ({error})"
            raise ValueError(f"{self._owner.name}: {cause}") from error
        return self._pick_results(arrays), input_shape

    def known_queue(self, inputs: tuple[Traits | None, ...]) -> BoundPlan | None:
        """Return what an earlier call on such inputs has launched, if it gave no `out` and did not blend."""
        checked = self._checked.get((False, inputs))
        return checked.queue if checked else None

    def _several_outs(self, out: Any) -> tuple[Any, ...]:
        if not isinstance(out, tuple | list) or len(out) != len(self.interface.outs):
            raise self._wrong_outs(f"a {type(out).__name__}")
        return tuple(out)

    def _wrong_outs(self, found: str) -> TypeError:
        count, rules = len(self.interface.outs), {0: "None, as the result replaces an input", 2: "a pair of arrays"}
        return TypeError(f"out is {found}, but must be {rules.get(count, f'a tuple of {count} arrays')}")

    def _refuse_overlap(self, written: int, other: int, coincide: bool) -> None:
        inputs, in_place = self.interface.inputs, self._get_op().in_place
        out = inputs[written] if written < len(inputs) else "out"
        name = inputs[other] if other < len(inputs) else "itself"
        if name != in_place or not coincide:
            rule = f"{name} itself or separate memory" if name == in_place else "separate memory"
            raise ValueError(f"{out} overlaps {name}, but must be {rule}")

    def _check(self, blends: bool, given: tuple[Any, ...]) -> Checked:
        """`given` has the `Traits` of each array, or None for one that is left out."""
        interface, first, library = self.interface, given[0], given[0].library
        buffers = [
            each and Buffer(each, slot, 0, each.alignment, name)
            for slot, (each, name) in enumerate(zip(given, interface.arrays))  # noqa: B905
        ]
        inferred = self._infer(buffers[: len(interface.inputs)])
        results = [None if name in self._unwanted else spec for name, spec in zip(interface.results, inferred)]  # noqa: B905
        self._check_results(results, given, blends)

        new, pairs = [], []
        for slot, result in zip(interface.written, results):  # noqa: B905
            if slot >= len(given):
                new.append(result)
                buffers.append(result and Buffer(result, slot, name=interface.arrays[slot]))
            elif result and result.size:
                others = (j for j in range(len(given)) if j < slot or j not in interface.written)
                pairs += [(slot, j) for j in others if (other := buffers[j]) and other.size]
        must_wait, owner = library.must_wait, first.device
        if len(given) > 1:
            self._require_one_side(given)
            present = [each for each in given if each]
            must_wait, owner = any(each.library.must_wait for each in present), common_device(present)

        if library.on_host:
            allocators = [partial(_allocate_on_host, library, spec) if spec else _allocate_nothing for spec in new]
            return self._checked.keep((blends, given), Checked(first.shape, allocators, pairs, None, None, (), False))
        device, queue = owner or library.default_device(), None
        if any([result and result.size for result in results]):  # noqa: C419 (this is the faster way)
            plan = build_plan(self._get_op(), buffers, inferred, blends, device.limits)
            queue = device.bind(plan, library.scratch, self._owner.loaded)
        allocators = [library.allocator(device, spec.shape, spec.dtype) if spec else _allocate_nothing for spec in new]
        more_streams = (0,) if new and not library.has_current_stream else ()
        checked = Checked(first.shape, allocators, pairs, device, queue, more_streams, must_wait)
        # If all the arrays are empty, the default device was taken, and that can differ next time.
        return checked if owner is None else self._checked.keep((blends, given), checked)

    def _infer(self, inputs: Sequence[ArraySpec | None]) -> tuple[Any, ...]:
        """A layer's first call also finds out whether its gradient fits, long before a training step would."""
        results = infer_results(op := self._get_op(), inputs)
        if op.gradient is not None and not self._owner.has_checked_gradient:
            self._owner.has_checked_gradient = derivatives_of(type(op)).check_fit(op, inputs, results)
        return results

    def _require_one_side(self, given: tuple[Any, ...]) -> None:
        sides = {each.library.on_host: name for each, (name, _, _) in zip(given, self._roles, strict=False) if each}
        if len(sides) > 1:
            raise TypeError(
                f"{sides[True]} is on the host and {sides[False]} is on a device, but they must be on the same side. "
                "Copy one, for example with gpuarray.to_gpu(), .get(), .cuda() or .cpu()"
            )

    def _check_results(self, results: Sequence[ArraySpec | None], given: Sequence[Any], blends: bool) -> None:
        interface, name, first = self.interface, self.interface.inputs[0], given[0]
        if blends and interface.outs != interface.results:
            raise TypeError("alpha and beta are given, but a result replaces an input")
        if blends and not all(is_float(result.dtype) for result in results if result):
            types = " and ".join(str(result.dtype) for result in results if result)
            raise TypeError(f"{name} has type {first.dtype} and gives {types}, but alpha and beta need floats")
        if results[0] and self._result_shape not in (None, results[0].shape):
            rule = f"{results[0].shape}, as {name} has shape {first.shape}"
            raise ValueError(f"input_shape is {self._result_shape}, but must be {rule}")
        for slot, result in zip(interface.written, results):  # noqa: B905
            if slot < len(given):
                self._check_out(slot, given[slot], result)

    def _check_out(self, slot: int, given: Traits | None, result: ArraySpec | None) -> None:
        name = self._roles[slot][0]
        if given and result:
            spec = ArraySpec(given.shape, given.dtype, name)
            spec.require_type(result.dtype)
            spec.require_shape(result.shape)
            self._require_writable(slot, given.writable)
        elif given:
            raise TypeError(
                f"{name} is an array, but must be None, as this call gives no {self.interface.arrays[slot]}"
            )
        elif result:
            raise self._wrong_outs(f"a tuple in which {name} is None")

    def _require_writable(self, slot: int, writable: bool) -> None:
        if not writable:
            raise ValueError(f"{self._roles[slot][0]} is read-only, but must be writable. Give a copy, or a new array")

    def _call_on_host(self, arrays: Sequence[Any], alpha: float, beta: float, scalars: tuple[Any, ...]) -> None:
        interface = self.interface
        outs = {i: arrays[slot] for i, slot in enumerate(interface.written) if arrays[slot] is not None}
        for i, out in outs.items():
            self._require_writable(interface.written[i], out.flags.writeable)
        if not any(out.size for out in outs.values()):
            return
        with np.errstate(all="ignore"):  # Infinities and NaN are data, as they are on the device.
            keywords = dict(zip(interface.scalars, scalars, strict=True))
            computed = self._get_op().reference(*arrays[: len(interface.inputs)], **keywords)
            computed = list(computed) if len(interface.results) > 1 else [computed]
            results = [np.asarray(result) for i, result in enumerate(computed) if i in outs]
            shapes, wanted = [result.shape for result in results], [out.shape for out in outs.values()]
            if shapes != wanted or len(computed) != len(interface.results):
                raise ValueError(
                    f"reference returned the shapes {list(map(np.shape, computed))}, but infer gives {wanted}"
                )
            for out, result in zip(outs.values(), results, strict=True):
                if alpha != 1 or beta:
                    result = alpha * result.astype(accumulator_type(out.dtype))
                if beta:
                    result += beta * out.astype(accumulator_type(out.dtype))
                out[...] = result


def _allocate_on_host(library: ArrayLibrary, spec: ArraySpec, _: None) -> tuple[Any, Any]:
    return (array := library.empty(spec.shape, spec.dtype)), view(array, "out").data


def _allocate_nothing(first: Any) -> tuple[Any, Any]:
    return None, None


def _coincide(a: Array, b: Array) -> bool:
    """Whether two arrays are the same elements in the same order."""
    return (a.ctypes.data, a.shape, a.strides) == (b.ctypes.data, b.shape, b.strides)
