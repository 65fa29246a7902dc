"""Derives two PyTorch operators from a layer's `Op`: `pycudaops::NAME` and `pycudaops::NAME_backward`.

The first takes the op's inputs and scalars, and `settings`. The second takes those of its gradient, `settings` and the
shape of the first input. Exported programs hold these names and arguments, so they never change. `settings` is the
layer's hyperparameters as JSON: one string costs the dispatcher less than seven lists. The strides of a result never
depend on those of the inputs.

Where the op is linear in its first input, once a few tensors are fixed, the backward operator is the adjoint of that
map. The two then give each other's derivatives, to any order. Otherwise there is only the first, in reverse mode.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pycudaops.core.errors import arguments_of
from pycudaops.core.spec import ArraySpec
from pycudaops.extend import Op
from pycudaops.extend.definition import Definition
from pycudaops.extend.interface import Interface, gradient_interface, gradient_of, infer_results, interface_of
from pycudaops.interop.torch.dispatch import Operator, Rules, batch_first
from pycudaops.interop.torch.portable import PORTABLE
from pycudaops.interop.torch.replay import Queue, queue_of
from pycudaops.runtime.arrays.torch import element_type, torch_type

_KEPT_LAYERS = 256


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def map_results(function: Callable[..., Any], results: Any) -> Any:
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)


def _dense(tensor: Tensor | None) -> Any:
    return tensor if tensor is None or tensor.is_cpu else tensor.contiguous()


def _tuples_for_lists(value: Any) -> Any:
    return tuple(map(_tuples_for_lists, value)) if isinstance(value, list) else value


def _schema(interface: Interface, first: str, last: str) -> str:
    tensors = (f"Tensor{'?' * (name in interface.optional)} {name}" for name in interface.inputs[1:])
    arguments = ", ".join([f"Tensor {first}", *tensors, *(f"Scalar {name}" for name in interface.scalars), last])
    return f"({arguments}) -> ({', '.join(['Tensor'] * len(interface.results))})"


def _fake_results(op: Definition, owner: str, tensors: Sequence[Any]) -> Any:
    """Return empty results, by the op's own rule. Sizes may be symbolic."""
    with arguments_of(owner):
        named = zip(interface_of(type(op)).inputs, tensors, strict=True)
        specs = [None if t is None else ArraySpec(t.shape, element_type(t, name), name) for name, t in named]
        results = tuple(tensors[0].new_empty(r.shape, dtype=torch_type(r.dtype)) for r in infer_results(op, specs))
    return results if len(results) > 1 else results[0]


class Binding:
    """`forward` and `backward` are the two operators. A subclass may know a faster batching rule, or a linear map."""

    has_linear_map = False

    def __init__(self, name: str, layer_class: type, op_class: type[Op]) -> None:
        self._layer_class, self._layers = layer_class, dict[str, Any]()
        self.interface, self._gradient = forward, backward = interface_of(op_class), gradient_interface(op_class)
        self._tensor_count = len(forward.inputs)
        self.differentiable = len(backward.results) if backward else 0  # The leading inputs have gradients.
        if forward.outs != forward.results or (backward and backward.outs != backward.results):
            raise TypeError(f"{layer_class.__name__} updates an input in place, which a PyTorch module cannot")

        rules = Rules(self._run, self._fake, self._batch, self._keep, self._reverse, self._tangent, self._queue)
        if op_class in PORTABLE:
            rules = rules._replace(portable=lambda x, settings: self.portable(self.layer(settings), x))
        self.forward = Operator(name, _schema(forward, forward.inputs[0], "str settings"), rules)
        if backward:
            rules = Rules(
                self._run_backward,
                self._fake_backward,
                self._batch_backward,
                self._keep_backward,
                self._reverse_backward,
                self._tangent_backward,
                self._queue_backward,
            )
            schema = _schema(backward, "dy", "str settings, SymInt[] input_shape")
            self.backward = Operator(f"{name}_backward", schema, rules)
            # Where each of the gradient's other inputs and scalars is, in the forward arguments and then results.
            names = (*forward.inputs, *forward.scalars, "settings", *forward.results)
            self._fixed = [names.index(name) for name in backward.inputs[1:]]
            self._scalars = [names.index(name) for name in backward.scalars]
            self._given = (*backward.inputs[1:], *backward.scalars)
            if op_class.linear and self.differentiable == 1:
                self.has_linear_map = {*forward.inputs[1:], *forward.scalars} <= set(self._given)

    # What a subclass may replace.

    def build(self, hyperparameters: dict[str, Any]) -> Any:
        return self._layer_class(**hyperparameters)

    def run(self, layer: Any, tensors: Sequence[Any], scalars: tuple[Any, ...]) -> Any:
        return layer._forward.call(tuple(map(_dense, tensors)), None, 1.0, 0.0, scalars)[0]

    def run_backward(self, layer: Any, tensors: Sequence[Any], scalars: tuple[Any, ...], shape: Sequence[int]) -> Any:
        return layer._backward_for(tuple(shape)).call(tuple(map(_dense, tensors)), None, 1.0, 0.0, scalars)[0]

    def queue(self, layer: Any, x: Tensor, input_shape: Sequence[int] | None) -> Queue:
        """Return what `run` launches on `x` alone, or with `input_shape` what `run_backward` does, if that is known."""
        return queue_of(layer._forward if input_shape is None else layer._backward_for(tuple(input_shape)), x)

    def portable(self, layer: Any, x: Tensor) -> Any:
        return PORTABLE[type(layer.op)](layer.op, x)

    def fake(self, layer: Any, tensors: Sequence[Any]) -> Any:
        return _fake_results(layer.op, type(layer).__name__, tensors)

    def fake_backward(self, layer: Any, tensors: Sequence[Any], shape: Sequence[int]) -> Any:
        return _fake_results(gradient_of(layer.op, shape), type(layer).__name__, tensors)

    def fixed(self, settings: str, values: Sequence[Any]) -> list[Tensor | None]:
        """Return the gradient's inputs after `dy`, given the forward arguments and then results."""
        return [values[position] for position in self._fixed]

    def linear(self, settings: str, x: Tensor, given: dict[str, Any]) -> Tensor:
        """Return the linear map of `x`, by differentiable operators. `given` has the gradient's other arguments."""
        names = (*self.interface.inputs[1:], *self.interface.scalars)
        return _as_tuple(self.forward(x, *map(given.get, names), settings))[0]

    def batched(self, layer: Any, call: Callable[..., Any], tensors: Sequence[Any], shape: Sequence[int]) -> Any:
        """Return `call(tensors, shape)` for a batch that leads each tensor. `shape` is that of one first input."""
        each = [
            call([None if tensor is None else tensor[i] for tensor in tensors], shape) for i in range(len(tensors[0]))
        ]
        return tuple(map(torch.stack, zip(*each, strict=True))) if isinstance(each[0], tuple) else torch.stack(each)

    # Layers, which keep their compiled plans.

    def layer(self, settings: str) -> Any:
        layer = self._layers.get(settings)
        if layer is None:
            if len(self._layers) >= _KEPT_LAYERS:
                self._layers.clear()
            hyperparameters = {name: _tuples_for_lists(value) for name, value in json.loads(settings).items()}
            layer = self._layers[settings] = self.build(hyperparameters)
        return layer

    def forget(self, settings: str) -> None:
        self._layers.pop(settings, None)
        for operator in (self.forward, self.backward) if self._gradient else (self.forward,):
            operator.forget()

    # The forward operator's rules. Its arguments are tensors, scalars and `settings`.

    def _run(self, *arguments: Any) -> Any:
        count = self._tensor_count
        return self.run(self.layer(arguments[-1]), arguments[:count], arguments[count:-1])

    def _queue(self, x: Tensor, settings: str) -> Queue:
        return self.queue(self.layer(settings), x, None)

    def _fake(self, *arguments: Any) -> Any:
        return self.fake(self.layer(arguments[-1]), arguments[: self._tensor_count])

    def _batch(self, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        tensors, rest = (
            batch_first(info.batch_size, arguments[: self._tensor_count], axes),
            arguments[self._tensor_count :],
        )
        # One sample is checked, since a batch can hide a missing axis.
        self._fake(*(None if t is None else t.new_empty(t.shape[1:], device="meta") for t in tensors), *rest)
        results = self.batched(
            self.layer(rest[-1]),
            lambda tensors, _: self.forward.overload(*tensors, *rest),
            tensors,
            tensors[0].shape[1:],
        )
        return results, map_results(lambda _: 0, results)

    def _keep(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = _as_tuple(output)
        ctx.settings, ctx.input_shape = inputs[-1], tuple(inputs[0].shape)
        ctx.constants = (None,) * (len(inputs) - self.differentiable)
        if not self._gradient:
            ctx.mark_non_differentiable(*results)
            return
        if len(results) > 1:
            ctx.mark_non_differentiable(*results[1:])
        ctx.scalars = [inputs[position] for position in self._scalars] if self._scalars else ()
        if self._fixed:
            fixed = self.fixed(ctx.settings, (*inputs, *results))
            ctx.save_for_backward(*fixed)
            ctx.save_for_forward(*fixed)

    def _reverse(self, ctx: Any, dy: Tensor, *_: Any) -> tuple[Any, ...]:
        gradients = self.backward(dy, *ctx.saved_tensors, *ctx.scalars, ctx.settings, ctx.input_shape)
        return gradients + ctx.constants if type(gradients) is tuple else (gradients, *ctx.constants)

    def _tangent(self, ctx: Any, tangent: Tensor, *_: Any) -> Any:
        result, others = self._linear_map(ctx, tangent), len(self.interface.results) - 1
        return (result, *[None] * others) if others else result

    def _linear_map(self, ctx: Any, x: Tensor) -> Tensor:
        self._require_linear_map()
        return self.linear(ctx.settings, x, dict(zip(self._given, (*ctx.saved_tensors, *ctx.scalars), strict=True)))

    def _require_linear_map(self) -> None:
        if not self.has_linear_map:
            name = self._layer_class.__name__
            raise NotImplementedError(f"{name}: forward mode and second derivatives need an Op that is `linear`")

    # The backward operator's rules. Its arguments are `dy`, the fixed tensors, scalars, `settings` and `input_shape`.

    def _run_backward(self, *arguments: Any) -> Any:
        count = 1 + len(self._fixed)
        return self.run_backward(self.layer(arguments[-2]), arguments[:count], arguments[count:-2], arguments[-1])

    def _queue_backward(self, dy: Tensor, settings: str, input_shape: Sequence[int]) -> Queue:
        return self.queue(self.layer(settings), dy, input_shape)

    def _fake_backward(self, *arguments: Any) -> Any:
        return self.fake_backward(self.layer(arguments[-2]), arguments[: 1 + len(self._fixed)], arguments[-1])

    def _batch_backward(self, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        count = 1 + len(self._fixed)
        results = self.batched(
            self.layer(arguments[-2]),
            lambda tensors, shape: self.backward.overload(*tensors, *arguments[count:-1], shape),
            batch_first(info.batch_size, arguments[:count], axes),
            arguments[-1],
        )
        return results, map_results(lambda _: 0, results)

    def _keep_backward(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        count = 1 + len(self._fixed)
        *ctx.scalars, ctx.settings, shape = inputs[count:]
        ctx.input_shape = tuple(shape)
        ctx.constants = (None,) * (len(inputs) - 1)
        ctx.save_for_backward(*inputs[1:count])
        ctx.save_for_forward(*inputs[1:count])

    def _reverse_backward(self, ctx: Any, ddx: Tensor, *_: Any) -> tuple[Any, ...]:
        return self._linear_map(ctx, ddx), *ctx.constants

    def _tangent_backward(self, ctx: Any, tangent: Tensor, *_: Any) -> Any:
        self._require_linear_map()
        return self.backward(tangent, *ctx.saved_tensors, *ctx.scalars, ctx.settings, ctx.input_shape)
