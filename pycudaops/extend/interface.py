"""The names in an `Op`, which are read from its methods. Layers, plans and PyTorch's schemas all follow from them."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple

from pycudaops.core.elements import Shape
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.definition import Definition

REQUIRED = inspect.Parameter.empty


class Interface(NamedTuple):
    inputs: tuple[str, ...]
    optional: frozenset[str]  # of the inputs
    results: tuple[str, ...]
    outs: tuple[str, ...]  # the results that are not inputs
    scalars: Mapping[str, Any]  # with their defaults, or REQUIRED
    fields: tuple[str, ...]

    @property
    def arrays(self) -> tuple[str, ...]:
        """The arrays of a call, as `plan` takes them."""
        return self.inputs + self.outs

    def bind_scalars(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := given.keys() - self.scalars.keys():
            raise TypeError(f"there is no argument {min(unknown)}")
        scalars = {**self.scalars, **given}
        if missing := [name for name, value in scalars.items() if value is REQUIRED]:
            raise TypeError(f"the scalar {missing[0]} is missing")
        return scalars


def _read_interface(kind: type[Definition]) -> Interface:
    where = f"{kind.__module__}.{kind.__qualname__}"
    if not getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        raise TypeError(f"{where} must be an Op under @dataclass(frozen=True), since its plans are kept")
    if missing := [method for method in ("infer", "reference", "plan") if not hasattr(kind, method)]:
        raise TypeError(f"{where} has no {' or '.join(missing)}, but every Op must")
    _, *parameters = inspect.signature(kind.infer).parameters.values()
    if not parameters or any(parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        raise TypeError(f"{where}.infer must have one plain parameter for each input, and at least one")
    inputs = tuple(parameter.name for parameter in parameters)
    reference = inspect.signature(kind.reference).parameters.values()
    return Interface(
        inputs,
        optional=frozenset(parameter.name for parameter in parameters[1:] if parameter.default is None),
        results=kind.results,
        outs=tuple(name for name in kind.results if name not in inputs),
        scalars={each.name: each.default for each in reference if each.kind == each.KEYWORD_ONLY},
        fields=tuple(field.name for field in dataclasses.fields(kind) if field.init),  # type: ignore[arg-type]
    )


interface_of: Callable[..., Interface] = cache(_read_interface)


def _read_gradient_interface(kind: type[Definition]) -> Interface | None:
    """Return the interface of the gradient of `kind`, once it is known that `kind` has all that it asks for."""
    if kind.gradient is None:
        return None
    forward, backward = interface_of(kind), interface_of(kind.gradient)
    for wanted, offered in (
        (backward.inputs[1:], forward.arrays),
        (backward.scalars, forward.scalars),
        (backward.fields, (*forward.fields, "input_shape")),
    ):
        if unknown := [name for name in wanted if name not in offered]:
            raise TypeError(
                f"{kind.gradient.__name__} takes {unknown[0]}, but as the gradient of {kind.__name__} "
                f"it can take only {', '.join(offered) or 'what that has'}"
            )
    return backward


gradient_interface: Callable[..., Interface | None] = cache(_read_gradient_interface)


def gradient_of(op: Definition, input_shape: Sequence[int] | None) -> Definition:
    assert op.gradient
    shape: Shape | None = None if input_shape is None else tuple(input_shape)
    fields = interface_of(op.gradient).fields
    return op.gradient(**{name: shape if name == "input_shape" else getattr(op, name) for name in fields})


def infer_results(op: Definition, inputs: Sequence[ArraySpec | None]) -> tuple[ArraySpec, ...]:
    """Return what `op.infer` does, always as a tuple."""
    inferred = op.infer(*inputs)
    results = tuple(inferred) if isinstance(inferred, (tuple, list)) else (inferred,)
    if len(results) != len(op.results) or not all(map(isinstance, results, repeat(ArraySpec))):
        raise TypeError(f"infer returned {inferred!r}, but must return an ArraySpec for each of {op.results}")
    return results
