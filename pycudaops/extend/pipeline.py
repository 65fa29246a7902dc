"""`Pipeline`: an op that is made of other ops, and whose method is written once."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from pycudaops.core.plan import Buffer
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.interface import interface_of
from pycudaops.extend.op import Op
from pycudaops.extend.planner import Planner
from pycudaops.extend.stages import HostStages, TracedStages


class Pipeline(Op):
    """A subclass is a frozen dataclass with one method, from which `infer`, `reference` and `plan` follow.

    `stages(run, *inputs)` calls `run(op, *inputs, **scalars)` for each stage, and returns an array that those gave, or
    a tuple with one for each of `results`. Its parameters name the inputs, and its keyword-only ones the scalars. It
    may look at the arrays' shapes and types, but not at their values or those of the scalars.

    On a device all the stages form one plan, and the arrays between them share scratch space. A stage that serves only
    results which the caller does not want is left out.
    """

    stages: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        cls.optional_results = cls.results if len(cls.results) > 1 else ()

    @classmethod
    def _parameters(cls) -> tuple[list[inspect.Parameter], list[inspect.Parameter]]:
        if not hasattr(cls, "stages"):
            raise TypeError(f"{cls.__module__}.{cls.__qualname__} has no stages, but every Pipeline must")
        _, _, *parameters = inspect.signature(cls.stages).parameters.values()
        if updated := [parameter.name for parameter in parameters if parameter.name in cls.results]:
            raise TypeError(f"{cls.__name__}.results has the input {updated[0]}, but a Pipeline updates none in place")
        scalars = [parameter for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
        return parameters[: len(parameters) - len(scalars)], scalars

    def infer(self, *inputs: ArraySpec | None) -> Any:
        run, interface = TracedStages(), interface_of(type(self))
        given = map(run.input, inputs, interface.inputs)
        returned = self.stages(run, *given, **dict.fromkeys(interface.scalars))
        specs = [None if array is None else ArraySpec(array.shape, array.dtype) for array in self._listed(returned)]
        return specs if len(specs) > 1 else specs[0]

    def reference(self, *inputs: Any, **scalars: Any) -> Any:
        with np.errstate(all="ignore"):
            return self.stages(HostStages(), *inputs, **scalars)

    def plan(self, p: Planner, *buffers: Buffer | None) -> None:
        run, interface = TracedStages(), interface_of(type(self))
        given = list(map(run.input, buffers, interface.inputs))
        returned = self.stages(run, *given, **{name: p.scalar(name) for name in interface.scalars})
        run.add_to_plan(p, self._listed(returned), results=[buffers[slot] for slot in interface.written])

    def _listed(self, returned: Any) -> list[Any]:
        arrays = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(arrays) != len(self.results) or not all(isinstance(array, Buffer | None) for array in arrays):
            name = type(self).__name__
            raise TypeError(f"{name}.stages returned {returned!r}, but must return an array for each of {self.results}")
        return arrays
