"""`Planner`: what an operator's `plan` method describes its launches to."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from pycudaops.core import source as sources
from pycudaops.core.arguments import Checker
from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import bits_type, is_float
from pycudaops.core.errors import PlanError
from pycudaops.core.geometry import ceil_div, needs_wide_index, round_up, vector_width
from pycudaops.core.plan import (
    MAX_BLOCK,
    MAX_THREADS,
    SCRATCH,
    SCRATCH_ALIGNMENT,
    Buffer,
    Computed,
    Constants,
    Launch,
    Limits,
    Plan,
    Scalar,
    as_dim3,
)
from pycudaops.core.source import Source
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.definition import Definition
from pycudaops.extend.interface import infer_results, interface_of

_COPY_THREADS = 256
_NO_BLEND = Constants(alpha=1.0, beta=0.0)
_CHECK_LAUNCH = Checker("launch")

_sources = BoundedCache[tuple[Any, ...], Source](limit=4096)


def _blame_the_plan(action: str, error: object) -> PlanError:
    """Name the line that called a `Planner`'s method, in an error about that method's arguments."""
    frame = sys._getframe(2)
    return PlanError(f"{frame.f_code.co_filename}, line {frame.f_lineno}, {action}: {error}")


class _Draft:
    """A plan under construction, which the planners of nested operators share."""

    def __init__(self, limits: Limits, sizing: bool = False) -> None:
        self.limits, self.sizing = limits, sizing
        self.launches: list[Launch] = []
        self.scratch: list[Buffer] = []
        self.in_use = self.peak = 0  # bytes of scratch

    def add(
        self,
        op: Definition,
        buffers: Sequence[Buffer | None],
        inferred: Sequence[ArraySpec | None],
        scalars: Mapping[str, Any],
        blend: Any,
    ) -> None:
        """`buffers` are the inputs and then the results, of which any that is not wanted is None.

        Scratch is a stack: what `op` takes is free again for the ops after it.
        """
        planner, in_use, peak = Planner(self, scalars, blend), self.in_use, self.peak
        launches, arrays = len(self.launches), len(self.scratch)
        if len(inferred) == 1:
            op.plan(planner, *buffers)
        elif not blend:
            op.plan(planner, *_with_scratch_for_unwanted(planner, op, buffers, inferred))
        if blend and not planner._blend_is_used:
            # The op cannot blend as it writes, so its results go to scratch space and are blended from there.
            self.in_use, self.peak = in_use, peak
            del self.launches[launches:], self.scratch[arrays:]
            count = len(buffers) - len(inferred)
            parts = [out and planner.scratch(out.shape, out.dtype) for out in buffers[count:]]
            self.add(op, [*buffers[:count], *parts], inferred, scalars, blend=None)
            for part, out in zip(parts, buffers[count:], strict=True):
                if part and out:
                    planner.copy(part, out, blend=True)
        if not self.limits.guard_bytes:
            self.in_use = in_use


def _with_scratch_for_unwanted(
    p: "Planner", op: Definition, buffers: Sequence[Buffer | None], inferred: Sequence[ArraySpec | None]
) -> list[Buffer | None]:
    """A plan writes every result but those that it has declared optional, so the others need memory, wanted or not."""
    filled, interface = list(buffers), interface_of(type(op))
    for name, slot, spec in zip(interface.results, interface.written, inferred):  # noqa: B905
        if filled[slot] is None and spec and name not in op.optional_results:
            filled[slot] = p.scratch(spec.shape, spec.dtype)
    return filled


class Planner:
    """The `p` of `Op.plan`. `limits` has the card's `architecture`, `multiprocessors` and `shared_bytes` a block."""

    def __init__(self, draft: _Draft, scalars: Mapping[str, Any], blend: Mapping[str, Scalar] | None) -> None:
        self.limits = draft.limits
        self._draft, self._scalars, self._blend, self._blend_is_used = draft, scalars, blend, False

    @property
    def blends(self) -> bool:
        """Whether alpha or beta has any effect, which is the macro BLEND of cuda/include/blend.cuh."""
        return self._blend is not None

    @property
    def blend(self) -> Mapping[str, Any]:
        """The argument for a kernel's `Blend`: the `alpha` and `beta` of each call."""
        self._blend_is_used = True
        return self._blend or _NO_BLEND

    def scalar(self, name: str) -> Any:
        """Return the argument for a number that each call gives: a keyword-only parameter of `reference`."""
        if name not in self._scalars:
            cause = f"the keyword-only parameters of reference are {list(self._scalars)}"
            raise _blame_the_plan(f"asks for the scalar {name}", cause)
        return self._scalars[name]

    def computed(self, function: Callable[..., Any], *scalars: str) -> Computed:
        """Return the argument for `function` of the scalars with these names. It runs whenever their values change."""
        return Computed(function, tuple(map(self.scalar, scalars)))

    def scratch(self, shape: int | Sequence[int], dtype: DTypeLike) -> Buffer:
        """Return an array that lasts until this operator's last launch. It may hold anything at first."""
        draft, guard = self._draft, self.limits.guard_bytes
        try:
            sizes = Checker("scratch").shape("shape", shape if isinstance(shape, Sequence) else (shape,))
            buffer = Buffer(ArraySpec(sizes, dtype, "scratch"), SCRATCH, draft.in_use + guard)
        except (TypeError, ValueError) as error:
            raise _blame_the_plan("asks for scratch", error) from None
        draft.scratch.append(buffer)
        draft.in_use = buffer.offset + round_up(buffer.nbytes, SCRATCH_ALIGNMENT)
        draft.peak = max(draft.peak, draft.in_use + guard, SCRATCH_ALIGNMENT)  # Even nothing has an address.
        return buffer

    def source(
        self,
        path: str | os.PathLike[str],
        /,
        *,
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
        **macros: Any,
    ) -> Source:
        """Return a `.cu` file with its macros: numbers, NumPy's types, or plain names. Each new set is compiled once.

        A relative `path` starts at the folder of the Python file that calls this, or else at our own `cuda` folder.
        """
        caller = sys._getframe(1).f_globals.get("__file__")
        # Checking a source takes longer than all the rest of a plan. 1 and 1.0 are equal, but differ as macros.
        key = caller, path, *macros.items(), *map(type, macros.values())
        is_plain = caller and not (include_dirs or options)
        try:
            if is_plain:
                return _sources[key]
        except (KeyError, TypeError):  # What cannot be hashed is refused below.
            pass
        try:
            theirs, ours = Path(caller or "plan.py").absolute().parent / path, sources.KERNEL_FOLDER / path
            code = Source.of(ours if ours.is_file() and not theirs.is_file() else theirs, macros, include_dirs, options)
        except (TypeError, ValueError) as error:
            raise _blame_the_plan(f"compiles {path}", error) from None
        return _sources.keep(key, code) if is_plain else code

    def launch(
        self,
        code: Source,
        kernel: str,
        /,
        *,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared_bytes: int = 0,
        **arguments: Any,
    ) -> None:
        """Add a launch of an `extern "C"` kernel. Arguments go by its parameters' names: write `in_` for `in`.

        A pointer takes a `Buffer` or None, a struct a dict or a named tuple of its fields, and an array a sequence.
        """
        if self._draft.sizing:
            return
        try:
            if not isinstance(code, Source):
                raise TypeError("the code must be what p.source returns")
            blocks, threads = as_dim3("grid", grid), as_dim3("block", block, MAX_BLOCK)
            if prod(threads) > MAX_THREADS:
                raise ValueError(f"block is {block}, but the limit is {MAX_THREADS} threads")
            if (shared := _CHECK_LAUNCH.integer("shared_bytes", shared_bytes, 0)) > self.limits.shared_bytes:
                raise ValueError(f"shared_bytes is {shared_bytes}, but the card's limit is {self.limits.shared_bytes}")
        except (TypeError, ValueError) as error:
            raise _blame_the_plan(f"launches {kernel} from {getattr(code, 'path', code)}", error) from None
        frame = sys._getframe(1)
        origin = frame.f_code.co_filename, frame.f_lineno
        self._draft.launches.append(Launch(code, kernel, blocks, threads, shared, arguments, origin))

    def call(self, op: Definition, /, *buffers: Buffer | None, blend: bool = False, **scalars: Any) -> None:
        """Add the plan of `op`, given its inputs and then its results. With `blend`, it applies our alpha and beta.

        One of several results may be None, if it is not wanted.
        """
        try:
            interface = interface_of(type(op))
            if len(buffers) != len(interface.arrays):
                raise TypeError(f"it gets {len(buffers)} arrays, but takes {', '.join(interface.arrays)}")
            named: list[Any] = []
            for name, buffer, (_, _, is_optional) in zip(interface.arrays, buffers, interface.roles, strict=True):
                if not (isinstance(buffer, Buffer) or (buffer is None and is_optional)):
                    raise TypeError(f"{name} is {buffer!r}, but must be one of the plan's arrays")
                named.append(buffer and Buffer(buffer, buffer.slot, buffer.offset, buffer.alignment, name))
            inferred = infer_results(op, named[: len(interface.inputs)])
            for slot, spec in zip(interface.written, inferred, strict=True):
                if named[slot] and not spec:
                    raise TypeError(f"{named[slot].name} is an array, but must be None, as there is no such result")
                if named[slot]:
                    named[slot].require_type(spec.dtype)
                    named[slot].require_shape(spec.shape)
            if blend and interface.outs != interface.results:
                raise TypeError("it updates an input in place, so it cannot blend")
            scalars = interface.bind_scalars(scalars)
        except (TypeError, ValueError) as error:
            raise _blame_the_plan(f"calls {type(op).__name__}", error) from None
        self._blend_is_used |= blend
        if any(named[slot] and named[slot].size for slot in interface.written):
            self._draft.add(op, named, inferred, scalars, self._blend if blend else None)

    def copy(self, source: Buffer, target: Buffer, *, blend: bool = False) -> None:
        """Add a copy between arrays of one size, which may convert one floating type to another, or `blend`."""
        converts = source.dtype != target.dtype or (blend and self.blends)
        if source.size != target.size or (converts and not (is_float(source.dtype) and is_float(target.dtype))):
            raise _blame_the_plan(f"copies {source} to {target}", "they must have one size, and one type or two floats")
        width = min(vector_width(each.itemsize, each.alignment, each.size) for each in (source, target))
        code = self.source(
            "extend/copy.cu",
            FROM=source.dtype if converts else bits_type(source.dtype),
            TO=target.dtype if converts else bits_type(target.dtype),
            CONVERTS=converts,
            WIDTH=width,
            BLEND=blend and self.blends,
            WIDE_INDEX=needs_wide_index(source.size),
        )
        arguments = {"from": source, "to": target, "blend": self.blend if blend else _NO_BLEND, "count": source.size}
        if blocks := ceil_div(source.size, _COPY_THREADS * width):
            self.launch(code, "copy", grid=blocks, block=_COPY_THREADS, shared_bytes=0, **arguments)

    def as_type(self, array: Buffer, dtype: DTypeLike) -> Buffer:
        """Return `array` if it has that floating type, and otherwise a converted copy in scratch space."""
        if array.dtype == dtype:
            return array
        self.copy(array, converted := self.scratch(array.shape, dtype))
        return converted


def build_plan(
    op: Definition, buffers: Sequence[Buffer | None], inferred: Sequence[ArraySpec | None], blends: bool, limits: Limits
) -> Plan:
    """A call's values are the addresses of `buffers`, then alpha and beta, and then the operator's scalars."""
    first, draft = len(buffers), _Draft(limits)
    blend = {"alpha": Scalar("alpha", first), "beta": Scalar("beta", first + 1)} if blends else None
    scalars = {name: Scalar(name, slot) for slot, name in enumerate(interface_of(type(op)).scalars, first + 2)}
    draft.add(op, buffers, inferred, scalars, blend)
    return Plan(tuple(draft.launches), draft.peak, [*filter(None, buffers), *draft.scratch])


def bytes_needed(op: Definition, inputs: Sequence[ArraySpec], limits: Limits) -> int:
    """Return the device memory of a call's inputs, results and scratch, even if it is too large to launch."""
    inferred, draft = infer_results(op, inputs), _Draft(limits, sizing=True)
    buffers = [Buffer(spec, slot) for slot, spec in enumerate((*inputs, *inferred))]
    draft.add(op, buffers, inferred, interface_of(type(op)).scalars, blend=None)
    return draft.peak + sum(buffer.nbytes for buffer in buffers)
