"""How an op's `gradient` and `tangent` fit it, and the rule that no gradient is dropped without an error.

Nothing here knows a framework. A layer's `bprop` and each binding only fetch the arrays that are named here.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pycudaops.core.elements import is_float
from pycudaops.core.plan import describe_array
from pycudaops.extend.definition import Definition
from pycudaops.extend.interface import Interface, infer_results, interface_of

Unwanted = tuple[str, ...]
"""The names of the results of an op that its caller has no use for."""


def _companion(kind: type[Definition], member: str) -> Interface:
    """Return the interface of `kind.gradient` or `kind.tangent`, once it is known that `kind` has all that it takes."""
    other, forward = getattr(kind, member), interface_of(kind)
    if not (isinstance(other, type) and issubclass(other, Definition)):
        raise TypeError(f"{kind.__name__}.{member} is {other!r}, but must be a subclass of Op")
    found = interface_of(other)
    for taken, offered in (
        (found.inputs[1:], (*forward.arrays, *(f"d{name}" for name in forward.results))),
        (found.scalars, forward.scalars),
        (found.fields, (*forward.fields, "input_shape")),
    ):
        if unknown := [name for name in taken if name not in offered]:
            raise TypeError(
                f"{kind.__name__}.{member} is {other.__name__}, which takes {unknown[0]}, "
                f"but it can take only {', '.join(offered) or f'what {kind.__name__} has'}"
            )
    # An input that the forward call left out is missing here too, whether or not `infer` has a default for it.
    return replace(found, optional=found.optional | forward.optional.intersection(found.inputs[1:]))


def _primal(name: str, candidates: Sequence[str]) -> str | None:
    """Return "x" for "dx", if that is one of `candidates`."""
    return name[1:] if name.startswith("d") and name[1:] in candidates else None


class Derivatives:
    """Get it from `derivatives_of`, which refuses a gradient that does not fit by its names."""

    def __init__(self, kind: type[Definition]) -> None:
        self._kind, self.forward = kind, interface_of(kind)
        self.gradient = None if kind.gradient is None else _companion(kind, "gradient")
        self.tangent = None if kind.tangent is None else _companion(kind, "tangent")

        self.incoming: dict[str, str] = {}
        """For each input of the gradient op that is a gradient, the forward result that it belongs to."""
        self.outgoing: dict[str, str] = {}
        """For each result of the gradient op, the forward input that it belongs to."""
        self.kept: tuple[str, ...] = ()
        """The inputs, results and scalars of a forward call that the gradient op takes."""
        if self.gradient:
            self._connect(self.gradient)

        self.constant_inputs = tuple(name for name in self.forward.inputs if name not in self.outgoing.values())
        """The inputs that get no gradient."""
        has_gradients = len(kind.constant_results) < len(self.forward.results)
        self.inputs_that_lose_gradients = self.constant_inputs if has_gradients else ()
        """Those for which it is an error to need one. If all the results are constant, none can be lost."""
        accounted_for = (*self.incoming.values(), *kind.constant_results)
        self.uncovered_results = tuple(name for name in self.forward.results if name not in accounted_for)
        """The results whose gradients have nowhere to go. That is an error only if one of them is ever needed."""
        self.has_linear_map = self._find_linear_map()

    def _connect(self, gradient: Interface) -> None:
        forward, (first, *others) = self.forward, gradient.inputs
        self.incoming[first] = _primal(first, forward.results) or forward.results[0]
        self.incoming |= {name: name[1:] for name in others if name not in forward.arrays}
        self.kept = (*(name for name in others if name in forward.arrays), *gradient.scalars)
        if len(gradient.results) > len(forward.inputs):
            raise self._misfit(f"has the results {gradient.results}, but there are only the inputs {forward.inputs}")
        for name, at_its_place in zip(gradient.results, forward.inputs, strict=False):
            self.outgoing[name] = _primal(name, forward.inputs) or at_its_place
        for names in (list(self.incoming.values()), list(self.outgoing.values())):
            if twice := [name for name in names if names.count(name) > 1]:
                raise self._misfit(f"has two gradients for {twice[0]}. Call each `d` and the name of its array")
        if constant := [name for name in self.incoming.values() if name in self._kind.constant_results]:
            raise self._misfit(f"takes a gradient for {constant[0]}, but that is one of the constant_results")

    def _find_linear_map(self) -> bool:
        """Whether the gradient op has a transpose, which needs no more than the gradient op itself is given."""
        forward, gradient, tangent = self.forward, self.gradient, self.tangent
        is_of_first_input = list(self.outgoing.values()) == [forward.inputs[0]]
        if tangent is None:
            return self._kind.linear and is_of_first_input and {*forward.inputs[1:], *forward.scalars} <= {*self.kept}
        is_transpose = gradient and len(self.incoming) == len(tangent.results) == 1
        if not (is_transpose and is_of_first_input and (*tangent.inputs[1:], *tangent.scalars) == self.kept):
            raise TypeError(
                f"{self._kind.__name__}.tangent must be the transpose of a gradient op that takes one gradient and "
                f"gives that of {forward.inputs[0]}. So it must have one result, and the further arguments {self.kept}"
            )
        return True

    def _misfit(self, cause: str) -> TypeError:
        assert self._kind.gradient
        return TypeError(f"{self._kind.__name__}.gradient is {self._kind.gradient.__name__}, which {cause}")

    def check_fit(self, op: Definition, inputs: Sequence[Any], results: Sequence[Any]) -> bool:
        """Given the specs of a forward call, refuse a gradient op whose results would not be like those inputs.

        Return False if this call cannot tell, because the gradient op takes fewer types or sizes than `op` does.
        """
        assert self.gradient
        specs = dict(zip((*self.forward.inputs, *self.forward.results), (*inputs, *results), strict=True))
        ignored, backward = getattr(op, "gradient_ignores", ()), gradient_of(op, inputs[0].shape)
        given = [None if name in ignored else specs[self.incoming.get(name, name)] for name in self.gradient.inputs]
        try:
            backward.infer(*given)
        except (TypeError, ValueError):
            return False  # It says so itself if it is ever called.
        for (name, primal), found in zip(self.outgoing.items(), infer_results(backward, given), strict=True):
            wanted = specs[primal]
            if (
                wanted
                and is_float(wanted.dtype)
                and not (found and found.shape == wanted.shape and is_float(found.dtype))
            ):
                described = found and describe_array(found.shape, found.dtype)
                raise self._misfit(
                    f"infers {described} for {name}, but that must be floats of {primal}'s shape, {wanted.shape}"
                )
        return True

    def unwanted(self, wanted_inputs: Collection[str]) -> Unwanted:
        """Return the results of the gradient op that nobody needs, given the inputs whose gradients somebody does."""
        for name in wanted_inputs:
            self.require_gradient_for(name)
        return tuple(name for name, primal in self.outgoing.items() if primal not in wanted_inputs)

    def require_gradient_for(self, name: str, constant: str = "{}.detach()") -> None:
        """Call it for each input or scalar whose gradient is needed. `constant` is how to say that it is not."""
        if name in self.forward.scalars:
            raise ValueError(
                f"{name} requires a gradient, but a scalar gets none. To learn it, make it an input of "
                f"{self._kind.__name__}, and give d{name} from the gradient op"
            )
        if name in self.constant_inputs:
            raise ValueError(f"{name} requires a gradient, but gets none. Give {constant.format(name)}")
        if name not in self.forward.inputs:
            raise ValueError(f"the gradient of {name!r} is wanted, but the inputs are {', '.join(self.forward.inputs)}")

    def require_linear_map(self, owner: str) -> None:
        if not self.has_linear_map:
            cause = "forward mode and second derivatives need an Op that is `linear`, or that has a `tangent`"
            raise NotImplementedError(f"{owner}: {cause}")

    def may_lack(self, name: str) -> bool:
        """Whether the gradient op takes None for this input, in place of the zeros of a result that no loss needs."""
        return bool(self.gradient and name in self.gradient.optional)

    def why_uncovered(self, result: str) -> str:
        """Return the error for one of `uncovered_results` whose derivative turns out to be needed."""
        return (
            f"the derivative of the result {result} is needed, but {self._kind.__name__}.gradient does not take it. "
            f"Give that op the input d{result}, or list {result} in {self._kind.__name__}.constant_results"
        )


derivatives_of: Callable[..., Derivatives] = cache(Derivatives)


def _filled_from(op: Definition, kind: Any, input_shape: Sequence[int] | None) -> Any:
    shape = None if input_shape is None else tuple(input_shape)
    return kind(**{name: shape if name == "input_shape" else getattr(op, name) for name in interface_of(kind).fields})


def gradient_of(op: Definition, input_shape: Sequence[int] | None) -> Any:
    """Return the gradient op of `op`, for a first input of `input_shape`."""
    return _filled_from(op, op.gradient, input_shape)


def tangent_of(op: Definition, input_shape: Sequence[int]) -> Any:
    return _filled_from(op, op.tangent, input_shape)
