"""What all layers share: fixed hyperparameters, and `out = alpha * result + beta * out` on the host or a device."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, Array, DType, Shape, is_float, sum_type
from pycudaops.core.plan import Limits, Plan
from pycudaops.layers.arguments import Checker
from pycudaops.runtime.arrays import BoundPlan, Form, Runner, View, common_runner, common_stream, view, view_output

_CHECKED_CALLS = 256  # kept by each layer


class Operands(NamedTuple):
    """All that a plan may depend on, beside hyperparameters. The tuples describe the inputs, then the results.

    A plan's slots are those arrays' addresses in the same order, then alpha and beta, then its scratch buffers.
    """

    shapes: tuple[Shape, ...]
    alignments: tuple[int, ...]  # in bytes, up to VECTOR_BYTES
    dtype: DType  # of the first input
    blend: bool  # whether alpha or beta has any effect
    limits: Limits


class Result(NamedTuple):
    shape: Shape
    dtype: DType


class Task(NamedTuple):
    """What a layer makes of a call whose inputs it has accepted. It must not refer to the layer."""

    inputs: Mapping[str, Form]
    results: tuple[Result, ...]  # of the first input's kind
    definition: Callable[..., Any]  # from NumPy inputs to a result, not yet rounded, or a tuple of them
    planner: Callable[[Operands], Plan]
    in_place: str | None = None  # the input that the result may replace, element for element
    out_name: str = "out"  # what the caller knows the result's array as


class _Checked(NamedTuple):
    task: Task
    runner: Runner | None = None  # None on the host
    queue: BoundPlan | None = None  # None if there is nothing to write


class Layer:
    """A subclass keeps each constructor argument in an attribute of the same name, and never changes it."""

    def __init__(self) -> None:
        self._name = type(self).__name__
        self._check = Checker(self._name)
        self._input_shape: Shape | None = None  # of the last `fprop`
        self._checked: dict[Hashable, _Checked] = {}

    @classmethod
    def _own_class(cls) -> Any:
        """Return the class that defines the hyperparameters. A user's subclass may take other arguments."""
        return next(base for base in cls.__mro__ if base.__module__.startswith("pycudaops."))

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(self._own_class()).parameters}

    def __setstate__(self, hyperparameters: dict[str, Any]) -> None:
        self._own_class().__init__(self, **hyperparameters)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{name}={value!r}' for name, value in self.__getstate__().items())})"

    def __setattr__(self, name: str, value: object) -> None:
        if name[0] != "_" and name in self.__dict__ and name in self.__getstate__():
            raise AttributeError(f"{self._name}: {name} cannot be changed. Make a new layer")
        object.__setattr__(self, name, value)

    def _require_float(self, name: str, array: Form) -> None:
        if not is_float(array.dtype):
            raise TypeError(f"{self._name}: {name} has type {array.dtype}, but must be one of {', '.join(FLOAT_TYPES)}")

    def _require_type(self, name: str, array: Form, *allowed: DType | type) -> None:
        if array.dtype not in allowed:
            names = " or ".join(str(np.dtype(dtype)) for dtype in allowed)
            raise TypeError(f"{self._name}: {name} has type {array.dtype}, but must be {names}")

    def _require_writable(self, name: str, writable: bool) -> None:
        if not writable:
            raise ValueError(f"{self._name}: {name} is read-only, but must be writable. Give a copy, or a new array")

    def _require_axes(self, name: str, shape: Shape, *axes: str) -> None:
        if len(shape) != len(axes):
            raise ValueError(f"{self._name}: {name} has shape {shape}, but must be {len(axes)}-D ({', '.join(axes)})")

    def _require_shape(self, name: str, array: Form, expected: Shape, origin: tuple[str, Shape]) -> None:
        """`origin` is the name and shape of the array that `expected` follows from."""
        if array.shape != expected:
            reason = f"as {origin[0]} is {origin[1]}"
            raise ValueError(f"{self._name}: {name} has shape {array.shape}, but must be {expected}, {reason}")

    def _find_input_shape(self, input_shape: Any, out: Any, dy: Shape) -> tuple[str, Shape]:
        """Return what errors should call the source of the input's shape in a `bprop`, and that shape."""
        if input_shape is not None:
            return "input_shape", self._check.shape("input_shape", input_shape)
        if out is not None:
            return "out", view(out, self._name, "out").form.shape
        return "the input", self._default_input_shape(dy)

    def _default_input_shape(self, dy: Shape) -> Shape:
        if self._input_shape is None:
            raise ValueError(f"{self._name}: bprop needs the input's shape: give input_shape or out, or call fprop")
        return self._input_shape

    def _pair(self, out: Any) -> tuple[Any, Any]:
        """Return the `out` of a call with two results."""
        if out is None:
            return None, None
        if not isinstance(out, tuple | list) or len(out) != 2 or out[0] is None or out[1] is None:
            raise TypeError(f"{self._name}: out is a {type(out).__name__}, but must be a pair of arrays")
        return out[0], out[1]

    def _call(
        self,
        describe: Callable[..., Task],
        option: Hashable,
        views: tuple[View, ...],
        outs: tuple[Any, ...],
        alpha: float = 1.0,
        beta: float = 0.0,
        guard: Callable[[], None] | None = None,
    ) -> tuple[Any, ...]:
        """Return the results for the inputs in `views`: in `outs`, or in new arrays if those are None.

        `describe(layer, option, blend, *forms)` checks the inputs, and runs only for forms that are new. Calls on small
        arrays spend their time here, so all that can be is left to that first call. `guard` runs after those checks
        and before anything is written, to refuse the inputs for what they hold.
        """
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = self._check.real("alpha", alpha), self._check.real("beta", beta)
        inputs, given, overlaps = len(views), outs[0] is not None, False
        if given:
            for out in outs:
                target = view_output(out, self._name, "out")
                for other in views:
                    overlaps |= other.address < target.end and target.address < other.end and other.address < other.end
                views += (target,)
        elif beta:
            raise ValueError(self._check.complaint("beta", beta, "0 when there is no `out` to add to"))
        key: tuple[Any, ...] = (describe, option, alpha != 1 or beta != 0, inputs)
        addresses: tuple[int, ...] = ()
        for found in views:
            key += (found.form,)
            addresses += (found.address,)
        task, runner, queue = self._checked.get(key) or self._check_call(key)
        if guard:
            guard()

        if runner is None:
            if not given:
                outs = tuple(views[0].host_empty(*result) for result in task.results)
                views += tuple(view(out, self._name, "out") for out in outs)
            self._refuse_overlaps(task, views[:inputs], views[inputs:])
            arrays = [found.host for found in views]
            self._call_on_host(task, arrays[:inputs], arrays[inputs:], alpha, beta)
            return outs
        if not given:
            library: Any = views[0].form.library
            outs = ()
            for shape, dtype in task.results:
                outs += (library.empty(runner, shape, dtype),)
                views += (view(outs[-1], self._name, "out"),)
                addresses += (views[-1].address,)
        if queue:
            if overlaps:
                self._refuse_overlaps(task, views[:inputs], views[inputs:])
            queue(addresses, (alpha, beta), common_stream(views))
        return outs

    def _refuse_overlaps(self, task: Task, inputs: Sequence[View], outs: Sequence[View]) -> None:
        others = dict(zip(task.inputs, inputs, strict=True))
        for out in outs:
            for name, other in others.items():
                if out.overlaps(other) and not (name == task.in_place and out.coincides(other)):
                    rule = f"{name} itself or separate memory" if name == task.in_place else "separate memory"
                    raise ValueError(f"{self._name}: {task.out_name} overlaps {name}, but must be {rule}")
            others["itself"] = out

    def _check_call(self, key: tuple[Any, ...]) -> _Checked:
        describe, option, blend, inputs, *forms = key
        task: Task = describe(self, option, blend, *forms[:inputs])
        first = forms[0]
        outs = forms[inputs:] or [Form(*result, first.library) for result in task.results]
        names = [task.out_name] if len(outs) == 1 else [f"out[{i}]" for i in range(len(outs))]
        for name, out, result in zip(names, outs, task.results, strict=True):
            self._require_type(name, out, result.dtype)
            if out.shape != result.shape:
                raise ValueError(f"{self._name}: {name} has shape {out.shape}, but must be {result.shape}")
            self._require_writable(name, out.writable)
        sides = {form.library is None: name for name, form in (*zip(names, outs, strict=True), *task.inputs.items())}
        if len(sides) > 1:
            raise TypeError(
                f"{self._name}: {sides[True]} is on the host and {sides[False]} is on a device, but they must be on "
                "the same side. Copy one, for example with gpuarray.to_gpu(), .get(), .cuda() or .cpu()"
            )

        checked, arrays = _Checked(task), (*task.inputs.values(), *outs)
        if first.library is not None:
            owner = common_runner(arrays, self._name)
            runner = owner or first.library.default_runner()
            shapes, alignments = zip(*((form.shape, form.alignment) for form in arrays), strict=True)
            operands = Operands(shapes, alignments, first.dtype, blend, runner.limits)
            work = any(prod(out.shape) for out in outs)
            queue = runner.bind(task.planner(operands), first.library.scratch) if work else None
            checked = _Checked(task, runner, queue)
            if owner is None:
                return checked  # The default can differ next time.
        if len(self._checked) >= _CHECKED_CALLS:
            self._checked.clear()
        self._checked[key] = checked
        return checked

    def _call_on_host(self, task: Task, inputs: list[Array], outs: list[Array], alpha: float, beta: float) -> None:
        self._require_writable(task.out_name, all(out.flags.writeable for out in outs))
        if not any(out.size for out in outs):
            return
        with np.errstate(all="ignore"):  # Infinities and NaN are data, as they are on the device.
            results = task.definition(*inputs)
            for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
                if alpha != 1 or beta:
                    result = alpha * result.astype(sum_type(out.dtype))
                if beta:
                    result += beta * out.astype(sum_type(out.dtype))
                out[...] = result
