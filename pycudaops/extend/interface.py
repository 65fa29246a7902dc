"""The names in an `Op`, which are read from its methods. Layers, plans and PyTorch's schemas all follow from them."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from pycudaops.core.spec import ArraySpec
from pycudaops.extend.definition import Definition

REQUIRED = inspect.Parameter.empty


@dataclasses.dataclass(frozen=True)
class Interface:
    inputs: tuple[str, ...]
    optional: frozenset[str]  # of the inputs
    results: tuple[str, ...]
    outs: tuple[str, ...]  # the results that are not inputs
    scalars: Mapping[str, Any]  # with their defaults, or REQUIRED
    fields: tuple[str, ...]

    @cached_property
    def arrays(self) -> tuple[str, ...]:
        """The arrays of a call, as `plan` takes them."""
        return self.inputs + self.outs

    @cached_property
    def written(self) -> tuple[int, ...]:
        """Where each result is among those."""
        return tuple(map(self.arrays.index, self.results))

    @cached_property
    def roles(self) -> tuple[tuple[str, bool, bool], ...]:
        """For each of those: what a caller calls it, whether it is written, and whether it may be None."""
        outs = ["out"] if len(self.outs) == 1 else [f"out[{i}]" for i in range(len(self.outs))]
        inputs = [(name, name in self.results, name in self.optional) for name in self.inputs]
        return *inputs, *((name, True, len(outs) > 1) for name in outs)

    def bind_scalars(self, given: Mapping[str, Any]) -> dict[str, Any]:
        scalars = {**self.scalars, **given}
        if len(scalars) > len(self.scalars):
            raise TypeError(f"there is no argument {min(given.keys() - self.scalars.keys())}")
        if len(given) < len(scalars) and (missing := [name for name, value in scalars.items() if value is REQUIRED]):
            raise TypeError(f"the scalar {missing[0]} is missing")
        return scalars


def _require_names(kind: type[Definition], member: str, allowed: Sequence[str]) -> None:
    names = getattr(kind, member)
    if not isinstance(names, tuple | list) or not set(names) <= set(allowed):
        raise TypeError(f"{kind.__name__}.{member} is {names!r}, but must be a tuple of names from {tuple(allowed)}")


def _read_interface(kind: type[Definition]) -> Interface:
    where = f"{kind.__module__}.{kind.__qualname__}"
    if not getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        raise TypeError(f"{where} must be an Op under @dataclass(frozen=True), since its plans are kept")
    if missing := [method for method in ("infer", "reference", "plan") if not hasattr(kind, method)]:
        raise TypeError(f"{where} has no {' or '.join(missing)}, but every Op must")
    parameters, scalars = kind._parameters()
    if not parameters or any(parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        raise TypeError(f"{where} must have one plain parameter for each input, and at least one")
    inputs, results = tuple(parameter.name for parameter in parameters), tuple(kind.results)
    outs = tuple(name for name in results if name not in inputs)
    _require_names(kind, "optional_results", allowed=outs)
    _require_names(kind, "constant_results", allowed=results)
    _require_names(kind, "unbatched_inputs", allowed=inputs[1:])
    return Interface(
        inputs,
        optional=frozenset(parameter.name for parameter in parameters[1:] if parameter.default is None),
        results=results,
        outs=outs,
        scalars={parameter.name: parameter.default for parameter in scalars},
        fields=tuple(field.name for field in dataclasses.fields(kind) if field.init),  # type: ignore[arg-type]
    )


interface_of: Callable[..., Interface] = cache(_read_interface)


def infer_results(op: Definition, inputs: Sequence[ArraySpec | None]) -> tuple[Any, ...]:
    """Return what `op.infer` does, always as a tuple. It holds a spec for each result, or None for one of several."""
    inferred = op.infer(*inputs)
    if isinstance(inferred, ArraySpec) and len(op.results) == 1:
        return (inferred,)
    results = tuple(inferred) if isinstance(inferred, tuple | list) else ()
    present = [isinstance(result, ArraySpec) for result in results if result is not None]
    if len(results) != len(op.results) or not present or not all(present):
        name = type(op).__name__
        raise TypeError(f"{name}.infer returned {inferred!r}, but must return an ArraySpec for each of {op.results}")
    return results
