"""Hands an op's `Derivatives` to PyTorch's autograd: what to save, and which operator each derivative calls.

Where the op is linear or has a `tangent`, that linear map and the backward operator are each other's transposes. So
they give each other's derivatives, to any order and in both modes. Any other op has a first derivative in reverse mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pycudaops.core.errors import arguments_of
from pycudaops.extend import Op
from pycudaops.extend.derivatives import derivatives_of
from pycudaops.extend.interface import Interface
from pycudaops.interop.torch.settings import Settings, SettingsFormat


# A compiled backward pass gets zeros for a result that no loss depends on, where an eager one gets None. So only the
# values can tell whether a gradient is needed. Reading them waits for the device, which a CUDA graph cannot hold.
@torch.library.custom_op("pycudaops::require_zeros", mutates_args=())
def _require_zeros(gradient: Tensor, complaint: str) -> Tensor:
    if gradient.any():
        raise NotImplementedError(complaint)
    return gradient.new_zeros(())


_require_zeros.register_fake(lambda gradient, complaint: gradient.new_empty(()))
_require_zeros.register_vmap(lambda info, axes, gradient, complaint: (_require_zeros(gradient, complaint), None))


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


class Family:
    """The operators of one op, which call each other. A subclass registers them."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    tangent: Callable[..., Any]

    def __init__(self, owner: str, op_class: type[Op], settings_format: SettingsFormat) -> None:
        self.owner, self.op_class, self.format = owner, op_class, settings_format
        self.derivatives = derivatives_of(op_class)

    def require_gradient_for(self, name: str) -> None:
        with arguments_of(self.owner):
            self.derivatives.require_gradient_for(name)

    def require_linear_map(self) -> None:
        self.derivatives.require_linear_map(self.owner)

    def linear_map(self, x: Tensor, kept: Sequence[Any], settings: Settings) -> dict[str, Tensor]:
        """Return the change in each result that has a gradient, for a change `x` in the first input."""
        derivatives, forward = self.derivatives, self.derivatives.forward
        if derivatives.tangent:
            return dict.fromkeys(derivatives.incoming.values(), self.tangent(x, *kept, *settings))
        values = dict(zip(derivatives.kept, kept, strict=True))
        results = self.forward(x, *(values[name] for name in (*forward.inputs[1:], *forward.scalars)), *settings)
        return {name: _as_tuple(results)[forward.results.index(name)] for name in derivatives.incoming.values()}


def _save(ctx: Any, tensors: Sequence[Any], scalars: Sequence[Any]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.scalars = scalars


class ForwardRules:
    """The derivatives of the forward operator, or of the tangent one, whose gradient is the same."""

    def __init__(self, family: Family, interface: Interface, is_tangent: bool = False) -> None:
        self._family, self._derivatives = family, (derivatives := family.derivatives)
        # The tangent's first input and its result stand for those of the forward op, so they go by their names here.
        self._arguments = (derivatives.forward.inputs[0], *interface.inputs[1:], *interface.scalars)
        self._results = tuple(derivatives.incoming.values()) if is_tangent else interface.results
        self._first_setting = len(self._arguments)

        # The tangent may also take the forward op's first input itself, so what it keeps is looked for after its own.
        names = (*self._arguments, *self._results)
        places = {name: names.index(name, int(is_tangent)) for name in derivatives.kept}
        self._kept_tensors = {name: place for name, place in places.items() if name not in interface.scalars}
        self._kept_scalars = [place for name, place in places.items() if name in interface.scalars]
        self._constant = [i for i, name in enumerate(self._results) if name in family.op_class.constant_results]
        self._uncovered = [i for i, name in enumerate(self._results) if name in derivatives.uncovered_results]
        self._may_ignore = hasattr(family.op_class, "gradient_ignores")
        # Calls on small tensors spend their time here, so an op that maps one tensor to one has a shorter way.
        self._is_simple = derivatives.gradient and len(self._arguments) == len(self._results) == 1 and not places
        # The tangent's further inputs only say where the linear piece is, so they count as constant.
        self._differentiable = self._arguments[:1] if is_tangent else self._arguments

    def keep(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings, ctx.input_shape = inputs[self._first_setting :], inputs[0].shape
        if self._is_simple:
            return
        results = _as_tuple(output)
        ctx.set_materialize_grads(False)
        if self._constant:
            ctx.mark_non_differentiable(*[results[i] for i in self._constant if results[i] is not None])
        if len(results) - len(self._constant) > 1:
            ctx.result_specs = [None if y is None else (y.shape, y.dtype) for y in results]
        ignored: Sequence[str] = ()
        if self._may_ignore:
            ignored = self._family.format.read_forward(ctx.settings, ctx.input_shape).op.gradient_ignores
        values = inputs[: self._first_setting] + results
        tensors = [None if name in ignored else values[place] for name, place in self._kept_tensors.items()]
        _save(ctx, tensors, scalars=[values[place] for place in self._kept_scalars])

    def reverse(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        family, derivatives, for_settings = self._family, self._derivatives, (None,) * len(ctx.settings)
        if self._is_simple:
            return family.backward(
                gradients[0], *family.format.to_backward(ctx.settings, ctx.input_shape, ())
            ), *for_settings

        wanted = [name for name, is_needed in zip(self._differentiable, ctx.needs_input_grad) if is_needed]  # noqa: B905
        arriving = {name: dy for name, dy in zip(self._results, gradients) if dy is not None}  # noqa: B905
        if not (wanted and arriving):
            return (None,) * self._first_setting + for_settings
        for name in wanted:
            if name in derivatives.constant_inputs:
                family.require_gradient_for(name)
        zeros = [self._zero_unless_needed(i, gradients[i]) for i in self._uncovered if gradients[i] is not None]
        settings = family.format.to_backward(ctx.settings, ctx.input_shape, derivatives.unwanted(wanted))
        found = family.backward(*self._gradient_inputs(ctx, arriving), *ctx.scalars, *settings)
        by_input = dict(zip(derivatives.outgoing.values(), _as_tuple(found)))  # noqa: B905
        # Adding the zeros keeps a compiler from dropping their checks as dead code.
        by_input = {name: sum(zeros, by_input[name]) for name in wanted}
        return *map(by_input.get, self._arguments), *for_settings

    def _zero_unless_needed(self, result: int, gradient: Tensor) -> Any:
        complaint = self._derivatives.why_uncovered(self._results[result])
        return _require_zeros(gradient.detach(), f"{self._family.owner}: {complaint}")

    def _gradient_inputs(self, ctx: Any, arriving: dict[str, Tensor]) -> list[Any]:
        """A result that no loss depends on has a gradient of zeros, which is None if the gradient op allows that."""
        interface, incoming, saved, inputs = (
            self._derivatives.gradient,
            self._derivatives.incoming,
            iter(ctx.saved_tensors),
            [],
        )
        assert interface
        for name in interface.inputs:
            value = arriving.get(incoming[name]) if name in incoming else next(saved)
            if value is None and name in incoming and not self._derivatives.may_lack(name):
                shape, dtype = ctx.result_specs[self._results.index(incoming[name])]
                value = next(iter(arriving.values())).new_zeros(shape, dtype=dtype)
            inputs.append(value)
        return inputs

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        family, changes = self._family, {}
        if len(self._constant) < len(self._results):
            for name, tangent in zip(self._differentiable, tangents, strict=False):
                if tangent is not None:
                    family.require_gradient_for(name)
            family.require_linear_map()
            # Forward mode cannot know whether a result's derivative will be used, so each one counts as needed.
            for i in self._uncovered:
                if ctx.result_specs[i] and ctx.result_specs[i][1].is_floating_point:
                    raise NotImplementedError(f"{family.owner}: {self._derivatives.why_uncovered(self._results[i])}")
            kept = () if self._is_simple else (*ctx.saved_tensors, *ctx.scalars)
            changes = family.linear_map(tangents[0], kept, ctx.settings)
        return tuple(map(changes.get, self._results)) if len(self._results) > 1 else changes.get(self._results[0])


class BackwardRules:
    """The derivatives of the backward operator, with respect to the gradients that it takes."""

    def __init__(self, family: Family, interface: Interface) -> None:
        self._family, self._inputs, self._incoming = family, interface.inputs, family.derivatives.incoming
        self._first_setting = len(interface.inputs) + len(interface.scalars)

    def keep(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings, ctx.gradient_shape = inputs[self._first_setting :], inputs[0].shape
        tensors = [value for name, value in zip(self._inputs, inputs, strict=False) if name not in self._incoming]
        _save(ctx, tensors, scalars=inputs[len(self._inputs) : self._first_setting])

    def reverse(self, ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        (family := self._family).require_linear_map()
        settings = family.format.to_forward(ctx.settings, ctx.gradient_shape)
        changes = family.linear_map(gradients[0], (*ctx.saved_tensors, *ctx.scalars), settings)
        needed = zip(self._inputs, ctx.needs_input_grad, strict=False)
        found = [
            changes[self._incoming[name]] if is_needed and name in self._incoming else None
            for name, is_needed in needed
        ]
        return *found, *[None] * (len(ctx.scalars) + len(ctx.settings))

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        self._family.require_linear_map()
        saved, named = iter(ctx.saved_tensors), zip(self._inputs, tangents, strict=False)
        inputs = [tangent if name in self._incoming else next(saved) for name, tangent in named]
        return self._family.backward(*inputs, *ctx.scalars, *ctx.settings)
