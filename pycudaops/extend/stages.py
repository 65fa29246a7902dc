"""The `run` of a `Pipeline`, which runs its stages at once on NumPy arrays, or records them for a plan."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pycudaops.core.elements import Array
from pycudaops.core.geometry import round_up
from pycudaops.core.plan import SCRATCH_ALIGNMENT, Buffer
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.definition import Definition
from pycudaops.extend.interface import infer_results, interface_of
from pycudaops.extend.planner import Planner


def _packed_offsets(specs: Sequence[Any]) -> list[int]:
    """Return where each array starts in a pack, and then where the pack ends."""
    return [0, *accumulate(round_up(spec.nbytes, SCRATCH_ALIGNMENT) for spec in specs)]


class Stages(ABC):
    """Its arrays have a `shape` and a `dtype`, and `array[n]` and `array[start:stop]` are parts of the first axis."""

    on_host: bool
    """Whether the stages run on NumPy, for a method that takes other types there than on a device."""

    def __call__(self, op: Definition, /, *inputs: Any, **scalars: Any) -> Any:
        """Return the result of `op`, or a tuple of its results."""
        interface = interface_of(type(op))
        if len(inputs) > len(interface.inputs):
            raise TypeError(f"{type(op).__name__} gets {len(inputs)} arrays, but takes {', '.join(interface.inputs)}")
        inputs += (None,) * (len(interface.inputs) - len(inputs))
        specs = [self._spec(op, name, array) for name, array in zip(interface.inputs, inputs, strict=True)]
        results = self._run(op, inputs, interface.bind_scalars(scalars), infer_results(op, specs))
        return tuple(results) if len(results) > 1 else results[0]

    def _spec(self, op: Definition, name: str, array: Any) -> ArraySpec | None:
        if array is None and name in interface_of(type(op)).optional:
            return None
        if not isinstance(array, np.ndarray if self.on_host else Buffer):
            raise TypeError(f"{name} of {type(op).__name__} is {array!r}, but must be one of the pipeline's arrays")
        return ArraySpec(array.shape, array.dtype, name)

    def each(self, op: Definition, /, *batches: Any, **scalars: Any) -> Any:
        """Return the results of `op` on each item of the first axis, stacked. A batch may be empty."""
        if batches[0].shape[0]:
            found = [self(op, *(batch[n] for batch in batches), **scalars) for n in range(batches[0].shape[0])]
            return tuple(map(self.stack, zip(*found, strict=True))) if len(op.results) > 1 else self.stack(found)
        specs = infer_results(op, [ArraySpec(batch.shape[1:], batch.dtype) for batch in batches])
        empty = [self._gather(ArraySpec((0, *spec.shape), spec.dtype), arrays=[], offsets=[]) for spec in specs]
        return tuple(empty) if len(empty) > 1 else empty[0]

    def stack(self, arrays: Sequence[Any]) -> Any:
        """Return arrays of one shape and type, along a new first axis. A device writes each where it belongs."""
        first = arrays[0]
        for array in arrays:
            (spec := ArraySpec(array.shape, array.dtype, "a stacked array")).require_type(first.dtype)
            spec.require_shape(first.shape)
        offsets = [n * first.nbytes for n in range(len(arrays))]
        return self._gather(ArraySpec((len(arrays), *first.shape), first.dtype), arrays, offsets)

    def pack(self, arrays: Sequence[Any]) -> Any:
        """Return any number of arrays in one array of bytes, which a later call can `unpack`."""
        *offsets, size = _packed_offsets(arrays)
        return self._gather(ArraySpec((size,), np.uint8), arrays, offsets)

    def unpack(self, packed: Any, specs: Sequence[ArraySpec]) -> list[Any]:
        """Return the arrays in a pack, given their shapes and types."""
        places = zip(_packed_offsets(specs), specs, strict=False)
        return [self.view(packed[start : start + spec.nbytes], spec.shape, spec.dtype) for start, spec in places]

    @abstractmethod
    def view(self, array: Any, shape: Sequence[int], dtype: DTypeLike | None = None) -> Any:
        """Return the same memory, or the start of it, with another shape or type."""

    @abstractmethod
    def _run(
        self, op: Definition, inputs: Sequence[Any], scalars: Mapping[str, Any], specs: Sequence[Any]
    ) -> list[Any]:
        """Return the results of a stage, whose `specs` have been inferred."""

    @abstractmethod
    def _gather(self, spec: ArraySpec, arrays: Sequence[Any], offsets: Sequence[int]) -> Any:
        """Return a new array that holds each of `arrays` at its offset in bytes."""


class HostStages(Stages):
    on_host = True

    def view(self, array: Array, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array:
        wanted = array.dtype if dtype is None else np.dtype(dtype)
        return array.reshape(-1).view(np.uint8)[: prod(shape) * wanted.itemsize].view(wanted).reshape(shape)

    def _run(
        self, op: Definition, inputs: Sequence[Any], scalars: Mapping[str, Any], specs: Sequence[Any]
    ) -> list[Any]:
        if not any(spec and spec.size for spec in specs):
            return [spec and np.empty(spec.shape, spec.dtype) for spec in specs]
        computed = op.reference(*inputs, **scalars)
        results, interface = [], interface_of(type(op))
        for slot, result, spec in zip(
            interface.written, computed if len(specs) > 1 else [computed], specs, strict=True
        ):
            if slot < len(inputs):
                inputs[slot][...] = result
                results.append(inputs[slot])
            else:
                results.append(spec and np.asarray(result, spec.dtype, order="C"))
        return results

    def _gather(self, spec: ArraySpec, arrays: Sequence[Any], offsets: Sequence[int]) -> Array:
        memory = np.zeros(spec.nbytes, np.uint8)
        for array, offset in zip(arrays, offsets, strict=True):
            self.view(memory[offset:], array.shape, array.dtype)[...] = array
        return self.view(memory, spec.shape, spec.dtype)


class _Stage(NamedTuple):
    op: Definition | None  # None for a copy
    inputs: Sequence[Buffer | None]
    outs: Sequence[Buffer | None]
    scalars: Mapping[str, Any]

    @property
    def written(self) -> list[Buffer]:
        arrays = (*self.inputs, *self.outs)
        slots = interface_of(type(self.op)).written if self.op else [1]
        return [array for slot in slots if (array := arrays[slot])]


class TracedStages(Stages):
    """Each array that a stage makes is a `Buffer` with a slot of its own. Slots get their memory in `add_to_plan`."""

    on_host = False

    def __init__(self) -> None:
        self._stages: list[_Stage] = []
        self._wholes: list[Buffer] = []  # by slot
        self._given: dict[int, Any] = {}  # the pipeline's own arrays, by their slots here
        self._inside: dict[int, Buffer] = {}  # for a slot that is written straight into a part of another, that part

    def input(self, array: ArraySpec | None, name: str) -> Buffer | None:
        if array is None:
            return None
        self._given[len(self._wholes)] = array
        return self._new(array, name)

    def _new(self, spec: ArraySpec, name: str = "") -> Buffer:
        self._wholes.append(whole := Buffer(spec, len(self._wholes), name=name))
        return whole

    def view(self, array: Buffer, shape: Sequence[int], dtype: DTypeLike | None = None) -> Buffer:
        return array.view(shape, dtype)

    def _run(
        self, op: Definition, inputs: Sequence[Any], scalars: Mapping[str, Any], specs: Sequence[Any]
    ) -> list[Any]:
        interface, arrays = interface_of(type(op)), list(inputs)
        for slot, spec in zip(interface.written, specs, strict=True):
            if slot >= len(inputs):
                arrays.append(spec and self._new(spec))
            elif inputs[slot].slot in (*self._given, *self._inside, *(part.slot for part in self._inside.values())):
                # The caller's array would change, or both of two arrays that share memory here and not on the host.
                raise ValueError(
                    f"{type(op).__name__} updates {interface.inputs[slot]} in place, so a stage must make it"
                )
        self._stages.append(_Stage(op, inputs, arrays[len(inputs) :], scalars))
        return [arrays[slot] for slot in interface.written]

    def _gather(self, spec: ArraySpec, arrays: Sequence[Any], offsets: Sequence[int]) -> Buffer:
        whole = self._new(spec)
        for array, offset in zip(arrays, offsets, strict=True):
            self._move(array, into=Buffer(array, whole.slot, offset))
        return whole

    def _move(self, array: Buffer, into: Buffer) -> None:
        """Have the stage that makes `array` write it there. What is only a part, or already has a place, is copied."""
        is_free = array.slot not in self._given and array.slot not in self._inside
        if is_free and array.nbytes == self._wholes[array.slot].nbytes:
            self._inside[array.slot] = into
        else:
            self._stages.append(_Stage(None, [array], [into], {}))

    def _outermost(self, array: Buffer) -> tuple[int, int]:
        """Return the slot that has the memory of `array`, and its offset there."""
        slot, offset = array.slot, array.offset
        while part := self._inside.get(slot):
            slot, offset = part.slot, offset + part.offset
        return slot, offset

    def add_to_plan(self, p: Planner, returned: Sequence[Buffer | None], results: Sequence[Buffer | None]) -> None:
        """`returned` is what the method gave for `results`, of which those that nobody wants are None."""
        needed = set()
        for array, result in zip(returned, results, strict=True):
            if array and result and (target := self.input(result, result.name)):
                self._move(array, into=target)
                needed |= {array.slot, target.slot}
        stages = self._needed_stages(needed)
        memory = self._given | self._in_scratch(p, stages)

        def placed(array: Buffer | None) -> Any:
            if array is None:
                return None
            slot, offset = self._outermost(array)
            return Buffer(array, memory[slot].slot, memory[slot].offset + offset, gcd(memory[slot].alignment, offset))

        # Only a lone stage that writes the whole result, and is the last to touch it, can blend as it writes.
        writers = [stage for stage in stages if any(self._outermost(out)[0] in self._given for out in stage.written)]
        for stage in stages:
            is_lone = len(writers) == len(stage.written) == len(stage.outs) == 1
            blends = p.blends and is_lone and stage is writers[0] is stages[-1]
            if stage.op is None:
                p.copy(placed(stage.inputs[0]), placed(stage.outs[0]), blend=blends)
            else:
                p.call(stage.op, *map(placed, (*stage.inputs, *stage.outs)), blend=blends, **stage.scalars)

    def _needed_stages(self, needed: set[int]) -> list[_Stage]:
        """Walk back from the slots that are `needed`, and keep the stages and the results that lead to them."""
        kept = []

        def is_needed(array: Buffer) -> bool:
            return array.slot in needed or (array.slot in self._inside and is_needed(self._inside[array.slot]))

        for stage in reversed(self._stages):
            if any(map(is_needed, stage.written)):
                kept.append(stage._replace(outs=[out if out and is_needed(out) else None for out in stage.outs]))
                needed.update(array.slot for array in stage.inputs if array)
        return kept[::-1]

    def _in_scratch(self, p: Planner, stages: Sequence[_Stage]) -> dict[int, Buffer]:
        """Lay out the arrays between stages, each in the first gap that is free until its last use."""
        uses = [[self._outermost(array)[0] for array in (*stage.inputs, *stage.outs) if array] for stage in stages]
        if p.limits.guard_bytes:
            between = dict.fromkeys(slot for slots in uses for slot in slots if slot not in self._given)
            return {slot: p.scratch(self._wholes[slot].shape, self._wholes[slot].dtype) for slot in between}
        last_use = {slot: n for n, slots in enumerate(uses) for slot in slots}
        offsets, live, total = dict[int, int](), list[tuple[int, int, int]](), 0
        for n, slots in enumerate(uses):
            live = [(start, end, last) for start, end, last in live if last >= n]
            for slot in (slot for slot in slots if slot not in offsets and slot not in self._given):
                offset, size = 0, round_up(self._wholes[slot].nbytes, SCRATCH_ALIGNMENT)
                for start, end, _ in sorted(live):
                    offset = end if offset + size > start else offset
                live.append((offset, offset + size, last_use[slot]))
                offsets[slot], total = offset, max(total, offset + size)
        if not offsets:
            return {}
        scratch = p.scratch(total, np.uint8)
        return {slot: scratch[offset:] for slot, offset in offsets.items()}
