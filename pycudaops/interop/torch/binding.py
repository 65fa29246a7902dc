"""Derives the PyTorch operators of an `Op`: `pycudaops::NAME`, `NAME_backward`, and for some ops `NAME_tangent`.

Each takes the inputs of its op, then its scalars, and then the settings. Exported programs hold these names and
arguments, so they never change. The strides of a result follow from the settings, and never from those of an input.

This only translates. What a gradient takes and gives, and how a batch runs, is in `pycudaops.extend`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import Shape
from pycudaops.core.errors import arguments_of
from pycudaops.extend import ArraySpec, Op
from pycudaops.extend.batching import Batch
from pycudaops.extend.caller import KEPT_SHAPES, Caller
from pycudaops.extend.derivatives import derivatives_of, gradient_of, tangent_of
from pycudaops.extend.interface import Interface, infer_results
from pycudaops.interop.torch.autograd import BackwardRules, Family, ForwardRules
from pycudaops.interop.torch.dispatch import Operator, Rules
from pycudaops.interop.torch.portable import PORTABLE
from pycudaops.interop.torch.settings import Request, Settings, SettingsFormat, channels_to_end
from pycudaops.runtime.arrays import view
from pycudaops.runtime.arrays.torch import element_type, torch_type


def is_channels_last(x: Tensor) -> bool:
    strides = x.stride()
    return len(strides) in (4, 5) and strides[1] == 1 and strides[-1] > 1


def _to_nchw(y: Tensor) -> Tensor:
    """Reorder the axes of a new channels-last result in place, since autograd forbids changing one that is a view."""
    for axis in range(1, y.ndim - 1):
        y.transpose_(axis, -1)
    return y


def _each(function: Callable[[Tensor], Any], tensors: Any) -> Any:
    """Map one tensor, or a sequence of tensors and Nones."""
    if isinstance(tensors, Tensor):
        return function(tensors)
    return tuple([None if tensor is None else function(tensor) for tensor in tensors])


def _as_planned(tensors: Sequence[Any], is_channels_last: bool) -> Any:
    return _each(lambda tensor: tensor.movedim(1, -1), tensors) if is_channels_last else tensors


class _Pass:
    """What one operator does with its arguments, apart from derivatives. This class runs the forward op."""

    def __init__(self, interface: Interface, settings_format: SettingsFormat) -> None:
        self.interface, self.format = interface, settings_format
        self.tensor_count, self.first_setting = len(interface.inputs), len(interface.inputs) + len(interface.scalars)
        self.callers = BoundedCache[tuple[Any, ...], tuple[Caller, bool]](KEPT_SHAPES)
        self.may_vary = "deterministic" in interface.fields

    # What differs between the passes.

    @property
    def op_follows_shape(self) -> bool:
        """Whether the same settings can give another op for another shape of the first tensor."""
        return self.format.reads_shape

    def read(self, settings: Settings, shape: Shape) -> Request:
        return self.format.read_forward(settings, shape)

    def op(self, request: Request, shape: Shape) -> Op:
        return request.op

    def for_batch(self, settings: Settings, shape: Shape, request: Request, input_shape: Shape) -> Settings:
        """Return the settings for another shape of the forward pass's first input."""
        return settings

    def gradients(self, request: Request) -> list[str]:
        """Return the forward inputs whose gradients this call computes."""
        return []

    # The operator's rules.

    def schema(self, settings: str, first: str | None = None) -> str:
        interface = self.interface
        tensors = [f"Tensor{'?' * (name in interface.optional)} {name}" for name in interface.inputs[1:]]
        scalars = [f"Scalar {name}" for name in interface.scalars]
        arguments = ", ".join([f"Tensor {first or interface.inputs[0]}", *tensors, *scalars, settings])
        return f"({arguments}) -> ({', '.join(['Tensor'] * len(interface.results))})"

    def _caller(self, arguments: tuple[Any, ...]) -> tuple[Caller, bool]:
        """Return the caller, which keeps its plans, and whether it takes the tensors as NHWC."""
        settings = arguments[self.first_setting :]
        if type(settings[-1]) is list:  # The dispatcher hands a shape over as one.
            settings = *settings[:-1], tuple(settings[-1])
        shape = tuple(arguments[0].shape)
        must_repeat = self.may_vary and torch.are_deterministic_algorithms_enabled()
        if found := self.callers.get(key := (settings, shape if self.op_follows_shape else None, must_repeat)):
            return found
        op: Any = self.op(request := self.read(settings, shape), shape)
        caller = Caller(
            replace(op, deterministic=True) if must_repeat else op, request.owner, self.interface, request.unwanted
        )
        return self.callers.keep(key, (caller, request.is_channels_last))

    def run(self, *arguments: Any) -> Any:
        caller, is_channels_last = self._caller(arguments)
        tensors = _each(Tensor.contiguous, _as_planned(arguments[: self.tensor_count], is_channels_last))
        results = caller.call(tensors, None, 1.0, 0.0, arguments[self.tensor_count : self.first_setting])[0]
        return _each(_to_nchw, results) if is_channels_last else results

    def launched(self, *arguments: Any) -> tuple[Any, Any]:
        """Return what `run` has just queued, and the traits of its tensors. It is None if `run` copied one of them."""
        caller, is_channels_last = self._caller(arguments)
        traits: tuple[Any, ...] = ()
        for tensor in _as_planned(arguments[: self.tensor_count], is_channels_last):
            if tensor is None:
                traits += (None,)
            elif tensor.is_contiguous():
                traits += (view(tensor.detach() if tensor.requires_grad else tensor, "").traits,)
            else:
                return None, ()
        return caller.known_queue(traits), traits

    def fake(self, *arguments: Any) -> Any:
        """Return empty results, by the op's own rule. Sizes may be symbolic."""
        x = arguments[0]
        request = self.read(arguments[self.first_setting :], tuple(x.shape))
        named = zip(
            self.interface.inputs, _as_planned(arguments[: self.tensor_count], request.is_channels_last), strict=True
        )
        with arguments_of(request.owner.name):
            specs = [None if t is None else ArraySpec(t.shape, element_type(t, name), name) for name, t in named]
            inferred = infer_results(self.op(request, tuple(x.shape)), specs)
        results = tuple(
            None if spec is None or name in request.unwanted else x.new_empty(spec.shape, dtype=torch_type(spec.dtype))
            for name, spec in zip(self.interface.results, inferred, strict=True)
        )
        results = _each(_to_nchw, results) if request.is_channels_last else results
        return results if len(results) > 1 else results[0]

    def vmap(self, overload: Any, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        tensors, scalars = arguments[: self.tensor_count], arguments[self.tensor_count : self.first_setting]
        settings = arguments[self.first_setting :]
        # One sample is checked by itself, since the batch's axis could pass for one that a sample lacks.
        samples: list[Any] = [
            t if t is None else t.new_empty([n for i, n in enumerate(t.shape) if i != axis], device="meta")
            for t, axis in zip(tensors, axes, strict=False)
        ]
        self.fake(*samples, *scalars, *settings)
        request = self.read(settings, shape := tuple(samples[0].shape))

        def call(joined: Sequence[Any], input_shape: Shape) -> Sequence[Any]:
            results = overload(*joined, *scalars, *self.for_batch(settings, shape, request, input_shape))
            return results if isinstance(results, tuple) else [results]

        batch = Batch(torch, info.batch_size, shape if request.input_shape is None else request.input_shape)
        arrays = list(zip(self.interface.inputs, tensors, axes, strict=False))
        results = batch.run(call, request.op, arrays, self.gradients(request))
        return (tuple(results), _each(lambda _: 0, results)) if len(results) > 1 else (results[0], 0)

    def portable(self, *arguments: Any) -> Any:
        """Return the results by PyTorch's own operators, or None if the op is not written in those."""
        request = self.read(arguments[self.first_setting :], tuple(arguments[0].shape))
        if (function := PORTABLE.get(type(op := self.op(request, tuple(arguments[0].shape))))) is None:
            return None
        scalars = dict(zip(self.interface.scalars, arguments[self.tensor_count :], strict=False))
        results = function(op, *_as_planned(arguments[: self.tensor_count], request.is_channels_last), **scalars)
        return _each(lambda y: y.movedim(-1, 1), results) if request.is_channels_last else results


def _planned_shape(shape: Shape, request: Request) -> Shape:
    return channels_to_end(shape) if request.is_channels_last else shape


class _BackwardPass(_Pass):
    op_follows_shape = True

    def read(self, settings: Settings, shape: Shape) -> Request:
        return self.format.read_backward(settings, shape)

    def op(self, request: Request, shape: Shape) -> Op:
        assert request.input_shape is not None
        backward: Op = gradient_of(request.op, _planned_shape(request.input_shape, request))
        return backward

    def for_batch(self, settings: Settings, shape: Shape, request: Request, input_shape: Shape) -> Settings:
        return self.format.to_backward(self.format.to_forward(settings, shape), input_shape, request.unwanted)

    def gradients(self, request: Request) -> list[str]:
        outgoing = derivatives_of(type(request.op)).outgoing
        return [primal for name, primal in outgoing.items() if name not in request.unwanted]


class _TangentPass(_Pass):
    op_follows_shape = True

    def op(self, request: Request, shape: Shape) -> Op:
        tangent: Op = tangent_of(request.op, _planned_shape(shape, request))
        return tangent


class Binding(Family):
    """The operators of one class of op. Errors begin with `owner`."""

    def __init__(self, name: str, owner: str, op_class: type[Op], settings_format: SettingsFormat) -> None:
        super().__init__(owner, op_class, settings_format)
        forward, gradient, tangent = self.derivatives.forward, self.derivatives.gradient, self.derivatives.tangent
        if any(interface and interface.outs != interface.results for interface in (forward, gradient, tangent)):
            raise TypeError(f"{owner} updates an input in place, which a PyTorch module cannot")
        self._passes: list[tuple[_Pass, Operator]] = []

        schema = (rules := _Pass(forward, settings_format)).schema(settings_format.forward_schema)
        self.forward = self.backward = self._register(name, schema, rules, ForwardRules(self, forward))
        if gradient and settings_format.backward_schema:
            # Whatever the op calls its first gradient, the operator calls it `dy`, unless that names another input.
            rules, first = _BackwardPass(gradient, settings_format), None if "dy" in gradient.inputs else "dy"
            schema = rules.schema(settings_format.backward_schema, first)
            self.backward = self._register(f"{name}_backward", schema, rules, BackwardRules(self, gradient))
        if tangent:
            schema = (rules := _TangentPass(tangent, settings_format)).schema(settings_format.forward_schema)
            self.tangent = self._register(
                f"{name}_tangent", schema, rules, ForwardRules(self, tangent, is_tangent=True)
            )

    def _register(self, name: str, schema: str, each: _Pass, derivatives: ForwardRules | BackwardRules) -> Operator:
        rules = Rules(
            run=each.run,
            launched=each.launched,
            fake=each.fake,
            vmap=each.vmap,
            portable=each.portable,
            keep=derivatives.keep,
            reverse=derivatives.reverse,
            jvp=derivatives.jvp,
            may_vary=each.may_vary,
        )
        self._passes.append((each, operator := Operator(name, schema, rules, each.tensor_count, each.first_setting)))
        return operator

    def forget(self) -> None:
        """Drop every plan, so that the next call sees edits to the kernels."""
        for each, operator in self._passes:
            each.callers.clear()
            operator.replays.clear()
