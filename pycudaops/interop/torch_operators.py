"""Registers a layer as two PyTorch operators: `pycudaops::NAME` and `pycudaops::NAME_backward`.

Every layer is linear in its first input once a few tensors are fixed, such as the indices that a sort chose. The
backward operator is the adjoint of that linear map, so the two give each other's derivatives, to any order.

Exported programs hold the operators' names and arguments, so these never change. `settings` is the layer's
hyperparameters as JSON: one string costs the dispatcher less than seven lists. Results are always contiguous.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

_library = torch.library.Library("pycudaops", "DEF")  # type: ignore[no-untyped-call]


def _first(results: Any) -> Tensor:
    first: Tensor = results[0] if isinstance(results, tuple) else results
    return first


def _map(function: Callable[..., Any], results: Any) -> Any:
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)


def _contiguous(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [tensor if tensor is None or tensor.is_cpu else tensor.contiguous() for tensor in tensors]


class _Operator:
    """A registered operator and its derivatives. Call it as the operator."""

    def __init__(
        self, name: str, schema: str, run: Any, fake: Any, batch: Any, keep: Any, reverse: Any, forward: Any
    ) -> None:
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
        for device in ("CPU", "CUDA"):
            _library.impl(name, run, device)  # type: ignore[no-untyped-call]
        self.overload = overload = getattr(torch.ops.pycudaops, name).default
        torch.library.register_fake(overload, fake, lib=_library)
        torch.library.register_vmap(overload, batch, lib=_library)
        torch.library.register_autograd(overload, reverse, setup_context=keep, lib=_library)
        # A registered derivative fails under torch.func, and gives zeros in forward mode. This route is slower.
        rules = {
            "forward": lambda *inputs: overload(*inputs),
            "setup_context": keep,
            "backward": reverse,
            "jvp": forward,
        }
        members = {name: staticmethod(rule) for name, rule in rules.items()} | {"generate_vmap_rule": True}
        self._function: Any = type(name, (torch.autograd.Function,), members)

    def __call__(self, *inputs: Any) -> Any:
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return self._function.apply(*inputs)
        return self.overload(*inputs)


class Operators(ABC):
    """A subclass says what is particular to one kind of layer. `apply` and `adjoint` are its two operators."""

    inputs: ClassVar[str] = "Tensor x"
    results: ClassVar[str] = "Tensor"  # Only the first has a gradient.
    fixed: ClassVar[tuple[str, ...]] = ()  # what the linear map depends on, named as `bprop` names it

    def __init__(self, name: str, kind: type) -> None:
        self.layer: Callable[[str], Any] = lru_cache(maxsize=256)(lambda settings: kind(**json.loads(settings)))
        self._keywords = [argument.split()[1] for argument in self.fixed]
        self.apply = _Operator(
            name,
            f"({self.inputs}, str settings) -> {self.results}",
            self._run,
            lambda *inputs: self.fake(self.layer(inputs[-1]), *inputs[:-1]),
            self._batch,
            self._keep,
            self._reverse,
            self._forward,
        )
        self.adjoint: _Operator = _Operator(
            f"{name}_backward",
            f"({', '.join(['Tensor dy', *self.fixed])}, str settings, SymInt[] input_shape) -> Tensor",
            self._run_adjoint,
            lambda dy, *others: dy.new_empty(others[-1]),
            self._batch_adjoint,
            self._keep_adjoint,
            self._reverse_adjoint,
            lambda ctx, tangent, *_: self.adjoint(tangent, *ctx.saved_tensors, ctx.settings, ctx.input_shape),
        )

    @abstractmethod
    def fake(self, layer: Any, *inputs: Any) -> Any:
        """Return empty results. Sizes may be symbolic."""

    def fix(self, layer: Any, inputs: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        """Return the tensors that `fixed` names."""
        return inputs[1:]

    def linear(self, settings: str, x: Tensor, *fixed: Any) -> Tensor:
        """Return the linear map of `x`, by differentiable operators."""
        return _first(self.apply(x, *fixed, settings))

    def bprop(self, layer: Any, dy: Tensor, out: Tensor, **fixed: Any) -> None:
        layer.bprop(dy, out=out, **fixed)

    def batched(self, call: Callable[..., Any], size: int, tensors: Sequence[Any], shape: Sequence[int]) -> Any:
        """Return `call(tensors, shape)` for a batch that leads each tensor. `shape` is that of one input."""
        merged = call(
            [None if tensor is None else tensor.flatten(0, 1) for tensor in tensors], [size * shape[0], *shape[1:]]
        )
        return _map(lambda result: result.unflatten(0, (size, shape[0])), merged)

    def _run(self, *inputs: Any) -> Any:
        return self.layer(inputs[-1]).fprop(*_contiguous(inputs[:-1]), inference=True)

    def _run_adjoint(self, *inputs: Any) -> Tensor:
        dy, *fixed = _contiguous(inputs[:-2])
        dx: Tensor = dy.new_empty(inputs[-1])
        self.bprop(self.layer(inputs[-2]), dy, dx, **dict(zip(self._keywords, fixed, strict=True)))
        return dx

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
