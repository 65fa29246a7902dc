"""Derives a JAX function from a layer.

This only translates. What a gradient takes and gives, and how a batch runs, is in `pycudaops.extend`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from pycudaops.core.elements import Shape
from pycudaops.core.errors import arguments_of
from pycudaops.extend import ArraySpec, Layer, Op
from pycudaops.extend.batching import Batch, BatchedCall
from pycudaops.extend.caller import Caller, Owner
from pycudaops.extend.derivatives import Derivatives, Unwanted, derivatives_of, gradient_of, tangent_of
from pycudaops.extend.interface import Interface, infer_results
from pycudaops.interop.jax.execution import execute

Arrays = dict[str, Any]
"""Arrays by the names of the forward op's inputs and results. A gradient goes by the name of its array."""


class _Batch(Batch):
    def one_by_one(self, call: BatchedCall, arrays: Sequence[Any]) -> list[Any]:
        """A loop in the program, since a Python loop would be compiled once for each sample."""
        return list(jax.lax.map(lambda sample: call(sample, self.input_shape), arrays))


def _as_types_of(arrays: Arrays, models: Arrays) -> Arrays:
    """JAX wants a gradient in the type of its array."""
    return {name: arrays[name].astype(model.dtype) for name, model in models.items()}


def _specs(arrays: Arrays) -> Arrays:
    return {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items() if array is not None}


def _linear(run: Callable[[Arrays, Arrays], Arrays], transposed: Callable[[Arrays, Arrays], Arrays]) -> Any:
    """Return `run`, which is linear in its first argument, with `transposed` as its gradient."""
    function = jax.custom_vjp(run)
    function.defvjp(lambda given, kept: (function(given, kept), kept), lambda kept, dy: (transposed(dy, kept), None))
    return function


@dataclass(frozen=True)
class _Call:
    """A layer's op, with the scalars and the shape of the first input that one call gives it."""

    op: Op
    owner: Owner
    scalars: dict[str, Any]
    input_shape: Shape

    @property
    def derivatives(self) -> Derivatives:
        return derivatives_of(type(self.op))

    def _run(
        self, make_op: Callable[[Op, Shape], Op], interface: Interface, inputs: Sequence[Any], unwanted: Unwanted = ()
    ) -> Arrays:
        """Return the results of one pass, by its own names for them. This is where `vmap` finds its rule."""
        derivatives, scalars = self.derivatives, tuple(self.scalars[name] for name in interface.scalars)
        is_backward = interface is derivatives.gradient
        gradients = [primal for name, primal in derivatives.outgoing.items() if is_backward and name not in unwanted]

        def call(arrays: Sequence[Any], input_shape: Shape) -> list[Any]:
            @jax.custom_batching.custom_vmap
            def run(arrays: Sequence[Any]) -> list[Any]:
                return execute(make_op(self.op, input_shape), interface, self.owner, arrays, scalars, unwanted)

            @run.def_vmap
            def run_batch(size: int, are_batched: Any, arrays: Sequence[Any]) -> tuple[Any, Any]:
                axes = [0 if is_batched else None for is_batched in are_batched[0]]
                named = list(zip(interface.inputs, arrays, axes, strict=True))
                results = _Batch(jnp, size, input_shape).run(call, self.op, named, gradients)
                return results, jax.tree.map(lambda _: True, results)

            return list(run(list(arrays)))

        return dict(zip(interface.results, call(inputs, self.input_shape), strict=True))

    def forward(self, inputs: Arrays) -> Arrays:
        derivatives, ignored = self.derivatives, getattr(self.op, "gradient_ignores", ())

        @jax.custom_vjp
        def function(inputs: Arrays) -> Arrays:
            return self._run(lambda op, _: op, derivatives.forward, [inputs[n] for n in derivatives.forward.inputs])

        def run_and_keep(primals: Arrays) -> tuple[Arrays, Any]:
            wanted = [name for name, primal in primals.items() if primal is not None and primal.perturbed]
            with arguments_of(self.owner.name):
                for name in derivatives.inputs_that_lose_gradients:
                    if name in wanted:
                        derivatives.require_gradient_for(name, constant="jax.lax.stop_gradient({})")
            values = {name: primal and primal.value for name, primal in primals.items()}
            values |= (results := function(values))
            kept = {name: None if name in ignored else values[name] for name in derivatives.kept if name in values}
            return results, (kept, dict.fromkeys(wanted))  # As keys, the names are no arrays to JAX.

        def reverse(residuals: Any, gradients: Arrays) -> tuple[Arrays]:
            kept, wanted = residuals
            arriving = {name: dy for name, dy in gradients.items() if not isinstance(dy, SymbolicZero | None)}
            for name in derivatives.uncovered_results:
                if name in arriving and jnp.issubdtype(arriving[name].dtype, jnp.floating):
                    raise NotImplementedError(f"{self.owner.name}: {derivatives.why_uncovered(name)}")
            # A result that no loss depends on has a gradient of zeros, which is None if the gradient op allows that.
            incoming = {
                result: arriving[result] if result in arriving else jnp.zeros(dy.shape, dy.dtype)
                for name, result in derivatives.incoming.items()
                if (dy := gradients[result]) is not None and (result in arriving or not derivatives.may_lack(name))
            }
            found = self.backward({name: specs[name] for name in wanted})(incoming, kept) if incoming else {}
            return (dict.fromkeys(derivatives.forward.inputs) | found,)

        specs = _specs(inputs)
        function.defvjp(run_and_keep, reverse, symbolic_zeros=True)
        results = function(inputs)
        return results | {name: jax.lax.stop_gradient(results[name]) for name in self.op.constant_results}

    def backward(self, wanted: Arrays) -> Callable[[Arrays, Arrays], Arrays]:
        """Return what takes the results' gradients, and what was kept, to gradients like `wanted`."""
        derivatives, gradient = self.derivatives, self.derivatives.gradient
        assert gradient

        def run(incoming: Arrays, kept: Arrays) -> Arrays:
            values = kept | {name: incoming.get(result) for name, result in derivatives.incoming.items()}
            found = self._run(gradient_of, gradient, [values[n] for n in gradient.inputs], derivatives.unwanted(wanted))
            return _as_types_of({primal: found[name] for name, primal in derivatives.outgoing.items()}, wanted)

        def differentiable(incoming: Arrays, kept: Arrays) -> Arrays:
            like_incoming = _specs(incoming)
            transposed = _linear(
                lambda dx, kept: _as_types_of(self.linear_map(dx, kept), like_incoming), differentiable
            )
            gradients: Arrays = _linear(run, transposed)(incoming, kept)
            return gradients

        return differentiable

    def linear_map(self, change: Arrays, kept: Arrays) -> Arrays:
        """Return the change in each result, for a `change` in the first input."""
        (derivatives := self.derivatives).require_linear_map(self.owner.name)
        interface = derivatives.tangent or derivatives.forward
        inputs = [*change.values(), *(kept[name] for name in interface.inputs[1:])]
        if not derivatives.tangent:
            return self._run(lambda op, _: op, interface, inputs)
        return dict(zip(derivatives.incoming.values(), self._run(tangent_of, interface, inputs).values(), strict=True))


def function_for(layer: Layer[Any]) -> Callable[..., Any]:
    """Return a pure function that takes what the layer's op does: its arrays, and its scalars by name.

    It gives the result, or a tuple of them. On the CPU it runs the NumPy definition.
    """
    if not isinstance(layer, Layer):
        raise TypeError(f"function_for: layer is {layer!r}, but must be an instance of pycudaops.extend.Layer")
    op, owner = layer.op, Owner(type(layer).__name__)
    derivatives, bind = derivatives_of(type(op)), Caller(op, owner).bind
    forward = derivatives.forward

    @partial(jax.jit, static_argnums=1)
    def traced(arrays: tuple[Any, ...], scalars: tuple[Any, ...]) -> Any:
        inputs = dict(zip(forward.inputs, arrays, strict=True))
        with arguments_of(owner.name):
            if missing := [name for name in forward.inputs if inputs[name] is None and name not in forward.optional]:
                raise TypeError(f"the array {missing[0]} is missing")
            if derivatives.gradient:
                specs = [None if x is None else ArraySpec(x.shape, x.dtype, name) for name, x in inputs.items()]
                derivatives.check_fit(op, specs, infer_results(op, specs))
        results = _Call(op, owner, dict(zip(forward.scalars, scalars, strict=True)), arrays[0].shape).forward(inputs)
        return tuple(map(results.get, forward.results)) if len(results) > 1 else results[forward.results[0]]

    def function(*inputs: Any, **named: Any) -> Any:
        for name in forward.scalars:
            if isinstance(named.get(name), jax.Array):
                raise TypeError(
                    f"{owner.name}: {name} is a JAX array, but a scalar must be a Python number. To trace it or learn "
                    f"it, make it an input of {type(op).__name__}"
                )
        return traced(*bind(inputs, named))

    function.__name__ = function.__qualname__ = owner.name
    return function
