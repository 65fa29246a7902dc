"""Runs an op as one step of an XLA program: in XLA's buffers, and on a GPU on XLA's stream, with no waiting."""

import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from pycudaops.core.errors import arguments_of
from pycudaops.core.plan import Buffer
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.caller import Caller, Owner
from pycudaops.extend.definition import Definition
from pycudaops.extend.derivatives import Unwanted
from pycudaops.extend.interface import Interface, infer_results
from pycudaops.extend.planner import build_plan
from pycudaops.runtime.arrays.base import View
from pycudaops.runtime.arrays.pooled import PooledLibrary
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.memory import dlpack


class _XlaBuffers(PooledLibrary):
    """XLA takes most of the card's memory at its start, so scratch space is one more result of the step."""

    def __init__(self) -> None:
        super().__init__()
        self.step = threading.local()  # the `stream` and the `scratch` of the step that this thread is running

    def view(self, array: Any, name: str) -> View:
        address, _ = array.__cuda_array_interface__["data"]
        key = address or 0, tuple(array.shape), array.dtype, array.__dlpack_device__()[1], self.step.stream
        return self._views.get(key) or self._describe_and_keep(key, array.dtype, name)

    def scratch(self, device: Gpu, size: int, capture: int) -> tuple[object, int] | None:
        """It was measured while tracing. If this card's plan needs more, the device's own scratch space is used."""
        found = self.view(self.step.scratch, "scratch")
        return (None, found.address) if size <= found.end - found.address else None


_BUFFERS = _XlaBuffers()


def _scratch_bytes(op: Definition, arrays: Sequence[ArraySpec | None], inferred: Sequence[ArraySpec | None]) -> int:
    if jax.default_backend() != "gpu":
        return 0
    buffers = [Buffer(spec, slot) if spec else None for slot, spec in enumerate(arrays)]
    return build_plan(op, buffers, inferred, blends=False, limits=Gpu.default().limits).scratch_bytes


def _require_jax_has_type(name: str, spec: ArraySpec | None) -> None:
    """JAX would silently make the buffer narrower than what the kernel writes."""
    if spec and jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype:
        raise TypeError(f"the result {name} has type {spec.dtype}, which JAX has only with jax_enable_x64")


def execute(
    op: Definition, interface: Interface, owner: Owner, inputs: Sequence[Any], scalars: Any, unwanted: Unwanted
) -> list[Any]:
    """Return the results of `op`, with None for each that is unwanted. Its checks are made now, while JAX traces."""
    with arguments_of(owner.name):
        named = zip(interface.inputs, inputs, strict=True)
        specs = [None if array is None else ArraySpec(array.shape, array.dtype, name) for name, array in named]
        inferred = infer_results(op, specs)
        results = [None if name in unwanted else spec for name, spec in zip(interface.results, inferred, strict=True)]
        for name, spec in zip(interface.results, results, strict=True):
            _require_jax_has_type(name, spec)
    if not any(spec and spec.size for spec in results):
        return [spec and jax.numpy.zeros(spec.shape, spec.dtype) for spec in results]

    caller, count = Caller(op, owner, interface, unwanted), len(inputs)
    # An input that the op updates shares its buffer with that result. XLA copies it first if it is still needed.
    updated = {slot: place for place, slot in enumerate(interface.written) if slot < count}
    new = [place for place, slot in enumerate(interface.written) if slot >= count]

    def step(context: Any, outputs: Any, *given: Any) -> None:
        arrays, scratch = outputs
        if scratch.__dlpack_device__()[0] == dlpack.CPU:
            view: Any = np.asarray
        else:
            _BUFFERS.step.stream, _BUFFERS.step.scratch = context.stream, scratch
            view = lambda buffer: _BUFFERS.view(buffer, "an array")  # noqa: E731
        buffers = [arrays[updated[slot]] if slot in updated else buffer for slot, buffer in enumerate(given)]
        views = [None if buffer is None else view(buffer) for buffer in (*buffers, *(arrays[place] for place in new))]
        outs = views[count:]
        caller.call(tuple(views[:count]), outs[0] if len(outs) == 1 else outs or None, scalars=scalars)

    # JAX counts only the arrays that are there. Scratch is in words, so that its length fits in 32 bits.
    aliases = {_place_among(inputs, slot): _place_among(results, place) for slot, place in updated.items()}
    scratch_bytes = _scratch_bytes(op, [*specs, *(results[place] for place in new)], inferred)
    shapes = [spec and jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in results]
    scratch = jax.ShapeDtypeStruct((scratch_bytes // 4 + 1,), np.uint32)
    arrays, _ = buffer_callback(step, (shapes, scratch), input_output_aliases=aliases)(*inputs)
    return list(arrays)


def _place_among(items: Sequence[Any], place: int) -> int:
    return sum(item is not None for item in items[:place])
