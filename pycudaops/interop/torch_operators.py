"""Registers a layer as two PyTorch operators: `pycudaops::NAME` and `pycudaops::NAME_backward`.

Every layer is linear in its first input once a few tensors are fixed, such as the indices that a sort chose. The
backward operator is the adjoint of that linear map, so the two give each other's derivatives, to any order.

Exported programs hold the operators' names and arguments, so these never change. `settings` is the layer's
hyperparameters as JSON: one string costs the dispatcher less than seven lists. The strides of a result never
depend on those of the inputs.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar

from torch import Tensor

from pycudaops.interop.torch_dispatch import Operator, Rules


def _first(results: Any) -> Tensor:
    first: Tensor = results[0] if isinstance(results, tuple) else results
    return first


def _map(function: Callable[..., Any], results: Any) -> Any:
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)


def _dense(tensor: Tensor | None) -> Any:
    return tensor if tensor is None or tensor.is_cpu else tensor.contiguous()


class Operators(ABC):
    """A subclass says what is particular to one kind of layer. `apply` and `adjoint` are its two operators."""

    inputs: ClassVar[str] = "Tensor x"
    results: ClassVar[str] = "Tensor"  # Only the first has a gradient.
    fixed: ClassVar[tuple[str, ...]] = ()  # what the linear map depends on, named as `bprop` names it
    options: ClassVar[dict[str, Any]] = {}  # for `bprop`

    def __init__(self, name: str, kind: type) -> None:
        self._kind, self._keywords = kind, [argument.split()[1] for argument in self.fixed]
        self.layer: Callable[[str], Any] = lru_cache(maxsize=256)(lambda settings: self.build(json.loads(settings)))
        rules = Rules(
            run=lambda *inputs: self.run(self.layer(inputs[-1]), *inputs[:-1]),
            fake=lambda *inputs: self.fake(self.layer(inputs[-1]), *inputs[:-1]),
            vmap=self._batch,
            setup_context=self._keep,
            backward=self._reverse,
            jvp=self._forward,
        )
        self.apply = Operator(name, f"({self.inputs}, str settings) -> {self.results}", rules)
        rules = Rules(
            run=lambda *inputs: self.run_adjoint(self.layer(inputs[-2]), inputs[-1], *inputs[:-2]),
            fake=lambda *inputs: self.fake_adjoint(self.layer(inputs[-2]), inputs[-1], inputs[0]),
            vmap=self._batch_adjoint,
            setup_context=self._keep_adjoint,
            backward=self._reverse_adjoint,
            jvp=lambda ctx, tangent, *_: self.adjoint(tangent, *ctx.saved_tensors, ctx.settings, ctx.input_shape),
        )
        arguments = ", ".join(["Tensor dy", *self.fixed, "str settings", "SymInt[] input_shape"])
        self.adjoint: Operator = Operator(f"{name}_backward", f"({arguments}) -> Tensor", rules)

    def build(self, hyperparameters: dict[str, Any]) -> Any:
        return self._kind(**hyperparameters)

    def run(self, layer: Any, *inputs: Any) -> Any:
        return layer.fprop(*map(_dense, inputs), inference=True)

    def run_adjoint(self, layer: Any, shape: Sequence[int], dy: Tensor, *fixed: Any) -> Any:
        keywords = dict(zip(self._keywords, map(_dense, fixed), strict=True))
        return layer.bprop(_dense(dy), input_shape=shape, **keywords, **self.options)

    @abstractmethod
    def fake(self, layer: Any, *inputs: Any) -> Any:
        """Return empty results. Sizes may be symbolic."""

    def fake_adjoint(self, layer: Any, shape: Sequence[int], dy: Tensor) -> Tensor:
        return dy.new_empty(shape)

    def fix(self, layer: Any, inputs: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        """Return the tensors that `fixed` names."""
        return inputs[1:]

    def linear(self, settings: str, x: Tensor, *fixed: Any) -> Tensor:
        """Return the linear map of `x`, by differentiable operators."""
        return _first(self.apply(x, *fixed, settings))

    def batched(self, call: Callable[..., Any], size: int, tensors: Sequence[Any], shape: Sequence[int]) -> Any:
        """Return `call(tensors, shape)` for a batch that leads each tensor. `shape` is that of one input."""
        merged = call(
            [None if tensor is None else tensor.flatten(0, 1) for tensor in tensors], [size * shape[0], *shape[1:]]
        )
        return _map(lambda result: result.unflatten(0, (size, shape[0])), merged)

    def _keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        *tensors, settings = inputs
        ctx.settings, ctx.input_shape, ctx.constants = settings, list(tensors[0].shape), (None,) * len(tensors)
        ctx.extras = ()
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])
            ctx.extras = (None,) * len(output[1:])
        if self.fixed:
            fixed = self.fix(self.layer(settings), tensors, output)
            ctx.save_for_backward(*fixed)
            ctx.save_for_forward(*fixed)

    def _reverse(self, ctx: Any, dy: Tensor, *_: Any) -> tuple[Any, ...]:
        return self.adjoint(dy, *ctx.saved_tensors, ctx.settings, ctx.input_shape), *ctx.constants

    def _forward(self, ctx: Any, tangent: Tensor, *_: Any) -> Any:
        result = self.linear(ctx.settings, tangent, *ctx.saved_tensors)
        return (result, *ctx.extras) if ctx.extras else result

    def _keep_adjoint(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        _, *fixed, ctx.settings, ctx.input_shape = inputs
        ctx.save_for_backward(*fixed)
        ctx.save_for_forward(*fixed)

    def _reverse_adjoint(self, ctx: Any, ddx: Tensor) -> tuple[Any, ...]:
        return self.linear(ctx.settings, ddx, *ctx.saved_tensors), *(None,) * (len(self.fixed) + 2)

    def _batch(self, info: Any, axes: Sequence[int | None], *inputs: Any) -> tuple[Any, Any]:
        tensors = _batch_first(info.batch_size, inputs[:-1], axes)
        self.fake(
            self.layer(inputs[-1]), *(None if t is None else t.new_empty(t.shape[1:], device="meta") for t in tensors)
        )
        results = self.batched(
            lambda tensors, _: self.apply.overload(*tensors, inputs[-1]), info.batch_size, tensors, tensors[0].shape[1:]
        )
        return results, _map(lambda _: 0, results)

    def _batch_adjoint(self, info: Any, axes: Sequence[int | None], *inputs: Any) -> tuple[Tensor, int]:
        tensors = _batch_first(info.batch_size, inputs[:-2], axes)
        return self.batched(
            lambda tensors, shape: self.adjoint.overload(*tensors, inputs[-2], shape),
            info.batch_size,
            tensors,
            inputs[-1],
        ), 0


def _batch_first(size: int, tensors: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    return [
        tensor if tensor is None else tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes, strict=False)
    ]
