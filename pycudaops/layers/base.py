"""What all layers share: fixed hyperparameters, and `out = alpha * result + beta * out` on the host or a device."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, Array, DType, Shape, is_float, sum_type
from pycudaops.core.plan import Limits, Plan
from pycudaops.layers.arguments import Checker
from pycudaops.runtime.arrays import BoundPlan, Form, Runner, View, common_runner

_CHECKED_CALLS = 256  # kept by each layer


class Operands(NamedTuple):
    """All that a plan may depend on, beside hyperparameters. The tuples describe the inputs, then the result.

    A plan's slots are those arrays' addresses in the same order, then alpha and beta, then its scratch buffers.
    """

    shapes: tuple[Shape, ...]
    alignments: tuple[int, ...]  # in bytes, up to VECTOR_BYTES
    dtype: DType
    blend: bool  # whether alpha or beta has any effect
    limits: Limits


class Task(NamedTuple):
    """What a layer makes of a call whose inputs it has accepted. It must not refer to the layer."""

    inputs: Mapping[str, Form]
    shape: Shape  # of the result, which has the type and kind of the first input
    definition: Callable[..., Array]  # from NumPy inputs to a new array, not yet rounded
    planner: Callable[[Operands], Plan]


class _Checked(NamedTuple):
    task: Task
    runner: Runner | None = None  # None on the host
    queue: BoundPlan | None = None  # None if there is nothing to write


class Layer:
    """A subclass keeps each constructor argument in an attribute of the same name, and never changes it."""

    def __init__(self) -> None:
        self._name = type(self).__name__
        self._check = Checker(self._name)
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

    def _call(
        self,
        describe: Callable[..., Task],
        option: Hashable,
        inputs: tuple[View, ...],
        target: View | None,
        alpha: float,
        beta: float,
    ) -> Any:
        """Compute one result into `target`, or return it as a new array.

        `describe(layer, option, blend, *forms)` checks the inputs, and runs only for forms that are new. Calls on small
        arrays spend their time here, so all that can be is left to that first call.
        """
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = self._check.real("alpha", alpha), self._check.real("beta", beta)
        if beta and target is None:
            raise ValueError(self._check.complaint("beta", beta, "0 when there is no `out` to add to"))
        key: tuple[Any, ...] = (describe, option, alpha != 1 or beta != 0, target and target.form)
        addresses: tuple[int, ...] = ()
        overlaps = False
        for form, _, address, end, _ in inputs:
            key += (form,)
            addresses += (address,)
            if target and address < target.end and target.address < end and address != end:
                overlaps = True
        task, runner, queue = self._checked.get(key) or self._check_call(key)
        if runner is None:
            return self._call_on_host(task, inputs, target, alpha, beta)

        result = None
        if target is None:
            _, dtype, library, *_ = inputs[0].form
            assert library is not None
            result = library.empty(runner, task.shape, dtype)
            target = library.view(result, self._name, "out")
        if queue:
            if overlaps:
                raise self._overlap_error(task)
            queue((*addresses, target.address), (alpha, beta), inputs[0].stream)
        return result

    def _overlap_error(self, task: Task) -> ValueError:
        return ValueError(f"{self._name}: out overlaps {' or '.join(task.inputs)}, but must be separate memory")

    def _check_call(self, key: tuple[Any, ...]) -> _Checked:
        describe, option, blend, out, *forms = key
        task: Task = describe(self, option, blend, *forms)
        first = forms[0]
        result: Form = out or Form(task.shape, first.dtype, first.library)
        if result.dtype != first.dtype:
            raise TypeError(f"{self._name}: out has type {result.dtype}, but must be {first.dtype}")
        if result.shape != task.shape:
            raise ValueError(f"{self._name}: out has shape {result.shape}, but must be {task.shape}")
        sides = {form.library is None: name for name, form in {"out": result, **task.inputs}.items()}
        if len(sides) > 1:
            raise TypeError(
                f"{self._name}: {sides[True]} is on the host and {sides[False]} is on a device, but they must be on "
                "the same side. Copy one with gpuarray.to_gpu() or .get()"
            )

        checked, arrays = _Checked(task), (*forms, result)
        if first.library is not None:
            owner = common_runner(arrays, self._name)
            runner = owner or first.library.default_runner()
            shapes, alignments = zip(*((form.shape, form.alignment) for form in arrays), strict=True)
            operands = Operands(shapes, alignments, first.dtype, blend, runner.limits)
            checked = _Checked(task, runner, runner.bind(task.planner(operands)) if prod(task.shape) else None)
            if owner is None:
                return checked  # The default can differ next time.
        if len(self._checked) >= _CHECKED_CALLS:
            self._checked.clear()
        self._checked[key] = checked
        return checked

    def _call_on_host(
        self, task: Task, inputs: tuple[View, ...], target: View | None, alpha: float, beta: float
    ) -> Array:
        arrays, dtype = [source.host for source in inputs], inputs[0].form.dtype
        out: Array = np.empty(task.shape, dtype) if target is None else target.host
        if not out.flags.writeable:
            raise ValueError(f"{self._name}: out is read-only, but must be writable")
        if any(np.shares_memory(array, out) for array in arrays):
            raise self._overlap_error(task)
        if out.size:
            with np.errstate(all="ignore"):  # Infinities and NaN are data, as they are on the device.
                result = task.definition(*arrays)
                if alpha != 1 or beta:
                    result = alpha * result.astype(sum_type(dtype))
                if beta:
                    result += beta * out.astype(sum_type(dtype))
                out[...] = result
        return out
