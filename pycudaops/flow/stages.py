"""Runs a method that is written once, as calls of operators: on NumPy arrays, on their specs, or into a plan.

A method is a function of `run` and arrays. It calls `run(op, *inputs)` for each stage, and returns a sequence of the
arrays that those gave.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, round_up
from pycudaops.extend.interface import infer_results

Run = Callable[..., Any]
Method = Callable[..., Sequence[Any]]

ALIGNMENT = 256


def run_on_host(op: Op, *inputs: Array | None) -> Any:
    specs = infer_results(op, [None if given is None else ArraySpec(given.shape, given.dtype) for given in inputs])
    computed = op.reference(*inputs)
    pairs = zip(computed if len(specs) > 1 else [computed], specs, strict=True)
    results = [np.asarray(result, spec.dtype, order="C") for result, spec in pairs]
    return results if len(results) > 1 else results[0]


class _Stage(NamedTuple):
    op: Op
    inputs: Sequence[ArraySpec | None]
    results: Sequence[ArraySpec]


def _trace(method: Method, inputs: Sequence[ArraySpec]) -> tuple[list[_Stage], Sequence[ArraySpec]]:
    """Each array is a spec of its own, which is known by its identity."""
    stages = []

    def run(op: Op, *given: ArraySpec | None) -> Any:
        results = [ArraySpec(spec.shape, spec.dtype) for spec in infer_results(op, given)]
        stages.append(_Stage(op, given, results))
        return results if len(results) > 1 else results[0]

    return stages, method(run, *inputs)


def specs_of(method: Method, *inputs: ArraySpec) -> tuple[ArraySpec, ...]:
    return tuple(_trace(method, inputs)[1])


def _offsets(stages: Sequence[_Stage], placed: Sequence[int]) -> tuple[dict[int, int], int]:
    """Lay out the arrays between stages, each in the first gap that is free until its last use. Also give the total."""
    last_use = {id(spec): n for n, stage in enumerate(stages) for spec in (*stage.results, *stage.inputs)}
    offsets, live, total = {}, list[tuple[int, int, int]](), 0
    for n, stage in enumerate(stages):
        live = [(start, end, last) for start, end, last in live if last >= n]
        for spec in (spec for spec in stage.results if id(spec) not in placed):
            offset, size = 0, round_up(spec.nbytes, ALIGNMENT)
            for start, end, _ in sorted(live):
                offset = end if offset + size > start else offset
            live.append((offset, offset + size, last_use[id(spec)]))
            offsets[id(spec)], total = offset, max(total, offset + size)
    return offsets, total


def part_of(memory: Buffer, offset: int, spec: ArraySpec) -> Buffer:
    return Buffer(spec, memory.slot, memory.offset + offset, memory.alignment)


def add_to_plan(p: Planner, method: Method, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
    stages, returned = _trace(method, inputs)
    buffers = dict(zip(map(id, (*inputs, *returned)), (*inputs, *results), strict=True))
    offsets, total = _offsets(stages, list(buffers))
    scratch = p.scratch(total, np.uint8)
    for op, given, made in stages:
        buffers |= {id(spec): part_of(scratch, offsets[id(spec)], spec) for spec in made if id(spec) in offsets}
        p.call(op, *(buffers.get(id(spec)) for spec in (*given, *made)))
