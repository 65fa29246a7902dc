"""One registered PyTorch operator, and the routes that a call of it can take.

Choosing a route quickly needs private calls of PyTorch's. Where one is missing, a slower public route is taken.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor

from pycudaops.interop.torch.replay import Queue, Replay, Replays

FLOAT_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64

forward_ad: Any = torch.autograd.forward_ad
_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
_has_torch_function = torch.overrides.has_torch_function_unary
_library = torch.library.Library("pycudaops", "DEF")  # type: ignore[no-untyped-call]

_PLAIN_KEYS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_UNUSUAL = -1  # every key, unless PyTorch tells us which are plain
with suppress(AttributeError):
    _UNUSUAL = ~reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)) for key in _PLAIN_KEYS.split())).raw_repr()


class Rules(NamedTuple):
    run: Callable[..., Any]
    fake: Callable[..., Any]
    vmap: Callable[..., Any]
    setup_context: Callable[..., None]
    backward: Callable[..., Any]
    jvp: Callable[..., Any]
    queue: Callable[..., Queue] | None = None  # what `run` has just launched on one tensor, as it was given
    portable: Callable[..., Any] | None = None  # the same in PyTorch's own operators, for ONNX


def is_ours(x: Any, types: set[torch.dtype]) -> bool:
    """Whether `x` is a dense tensor of one of `types`, on a device that our operators run on."""
    if not isinstance(x, Tensor) or x.dtype not in types:
        return False
    return (x.is_cuda or x.is_cpu) and x.layout == torch.strided and not x.is_nested


def batch_first(size: int, tensors: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """For a batching rule: give each tensor the batch as its first axis."""
    return [
        tensor if tensor is None else tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes, strict=False)
    ]


def _is_exporting_to_onnx() -> bool:
    onnx = None if torch.compiler.is_dynamo_compiling() else sys.modules.get("torch.onnx")
    return onnx is not None and onnx.is_in_onnx_export()


def _function(name: str, generate_vmap_rule: bool = False, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": generate_vmap_rule})


def _is_transformed(inputs: tuple[Any, ...]) -> bool:
    """Whether the call is under torch.func, or in forward mode."""
    try:
        return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    except AttributeError:
        tensors = () if torch.compiler.is_compiling() else (given for given in inputs if isinstance(given, Tensor))
        return any(
            torch.func.debug_unwrap(t) is not t or forward_ad.unpack_dual(t).tangent is not None for t in tensors
        )


def _is_plain(inputs: tuple[Any, ...]) -> bool:
    """Whether the dispatcher would do no more than record the gradient: no tracer, mode or subclass wants the call."""
    try:
        keys = _C._dispatch_tls_local_include_set().raw_repr()
        for given in inputs:
            if isinstance(given, Tensor):
                keys |= _C._dispatch_keys(given).raw_repr()
    except AttributeError:
        return False
    return not keys & _UNUSUAL and type(inputs[0]) is Tensor and not torch.overrides.has_torch_function(inputs)


class Operator:
    """Call it as you would `overload`."""

    def __init__(self, name: str, schema: str, rules: Rules) -> None:
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
        for device in ("CPU", "CUDA"):
            _library.impl(name, rules.run, device)  # type: ignore[no-untyped-call]
        self.overload = overload = getattr(torch.ops.pycudaops, name).default
        torch.library.register_fake(overload, rules.fake, lib=_library)
        torch.library.register_vmap(overload, rules.vmap, lib=_library)
        torch.library.register_autograd(overload, rules.backward, setup_context=rules.setup_context, lib=_library)

        def run_and_keep(ctx: Any, *inputs: Any) -> Any:
            rules.setup_context(ctx, inputs, results := rules.run(*inputs))
            return results

        def replay_and_keep(ctx: Any, x: Tensor, rest: tuple[Any, ...], replay: Replay) -> Any:
            rules.setup_context(ctx, (x, *rest), results := replay(x))
            return results

        def reverse_replay(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
            return rules.backward(ctx, *gradients)[0], None, None

        self._rules, self._replays = rules, Replays()
        self._can_replay = rules.queue and schema.split("->")[0].count("Tensor") == 1 and "Scalar" not in schema
        self._direct = _function(name, forward=run_and_keep, backward=rules.backward)
        # `Function.apply` is only checks for torch.func around this.
        replaying = _function(name, forward=replay_and_keep, backward=reverse_replay)
        self._apply_replay = super(torch.autograd.Function, replaying).apply  # type: ignore[misc]
        self._transformable = _function(
            name,
            generate_vmap_rule=True,
            forward=lambda *inputs: overload(*inputs),
            setup_context=rules.setup_context,
            backward=rules.backward,
            jvp=rules.jvp,
        )

    def __call__(self, x: Any, *rest: Any) -> Any:
        key, is_compiling = None, _is_compiling()
        if not is_compiling and self._can_replay and type(x) is Tensor:
            try:
                is_unusual = _C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL or _has_torch_function(x)
                if not is_unusual and forward_ad._current_level < 0:
                    key = x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_neg(), rest
            except (AttributeError, RuntimeError):  # Sparse and wrapped tensors have no address.
                pass
            if key and (replay := self._replays.exact.get(key) or self._replays.for_new_length(x, rest)):
                return self._apply_replay(x, rest, replay) if x.requires_grad and _is_grad_enabled() else replay(x)
        inputs = x, *rest
        # A registered derivative fails under torch.func, and gives zeros in forward mode.
        if _is_transformed(inputs):
            return self._transformable.apply(*inputs)
        if is_compiling or not _is_plain(inputs):
            portable = self._rules.portable
            return portable(*inputs) if portable and _is_exporting_to_onnx() else self.overload(*inputs)
        # Going through the dispatcher would double the host's time, which is most of the time on all but large maps.
        if _is_grad_enabled() and any([getattr(given, "requires_grad", False) for given in inputs]):  # noqa: C419
            results = self._direct.apply(*inputs)
        else:
            results = self._rules.run(*inputs)
        if key and x.is_cuda and self._rules.queue:
            queue = self._rules.queue(x.detach(), *rest)
            self._replays.remember(key, x, rest, queue, results, run=lambda x: self._rules.run(x, *rest))
        return results

    def forget(self) -> None:
        self._replays.clear()
