"""One registered PyTorch operator, and the routes that a call of it can take.

Choosing a route quickly needs private calls of PyTorch's. Where one is missing, a slower public route is taken.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor

from pycudaops.interop.torch.replay import PLAIN_TENSORS, Replays

forward_ad: Any = torch.autograd.forward_ad
_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
_has_torch_function = torch.overrides.has_torch_function_unary
_library = torch.library.Library("pycudaops", "FRAGMENT")  # type: ignore[no-untyped-call]

_PLAIN_KEYS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_UNUSUAL = -1  # every key, unless PyTorch tells us which are plain
with suppress(AttributeError):
    _UNUSUAL = ~reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)) for key in _PLAIN_KEYS.split())).raw_repr()


class Rules(NamedTuple):
    run: Callable[..., Any]
    launched: Callable[..., tuple[Any, Any]]  # what `run` has just queued for these arguments, and their traits
    fake: Callable[..., Any]
    vmap: Callable[..., Any]  # It takes the registered operator first.
    portable: Callable[..., Any]  # the same in PyTorch's own operators, for ONNX, or None if it is not written in those
    keep: Callable[..., None]  # autograd's `setup_context`
    reverse: Callable[..., Any]
    jvp: Callable[..., Any]
    may_vary: bool  # whether `run` follows `torch.use_deterministic_algorithms`


def is_exporting_to_onnx() -> bool:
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
                keys |= _C._dispatch_keys(given).raw_repr() if type(given) in PLAIN_TENSORS else _UNUSUAL
    except AttributeError:
        return False
    return not keys & _UNUSUAL and isinstance(inputs[0], Tensor) and not torch.overrides.has_torch_function(inputs)


class Operator:
    """Call it as you would `overload`. Scalars follow its tensors, and settings follow those."""

    def __init__(self, name: str, schema: str, rules: Rules, tensor_count: int, first_setting: int) -> None:
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
        for device in ("CPU", "CUDA"):
            _library.impl(name, rules.run, device)  # type: ignore[no-untyped-call]
        self.overload = overload = getattr(torch.ops.pycudaops, name).default
        torch.library.register_fake(overload, rules.fake, lib=_library)
        torch.library.register_vmap(overload, partial(rules.vmap, overload), lib=_library)
        torch.library.register_autograd(overload, rules.reverse, setup_context=rules.keep, lib=_library)
        self._rules, self.replays = rules, Replays(rules.run, tensor_count, first_setting, rules.may_vary)

        def run_and_keep(ctx: Any, *inputs: Any) -> Any:
            rules.keep(ctx, inputs, results := rules.run(*inputs))
            return results

        def replay_and_keep(ctx: Any, *tensors_and_call: Any) -> Any:
            replay, addresses, inputs = tensors_and_call[-1]
            rules.keep(ctx, inputs, results := replay(addresses, inputs))
            return results

        self._direct = _function(name, forward=run_and_keep, backward=rules.reverse)
        # Autograd spends time on each argument, so this has only the tensors and one more. It ignores the Nones that
        # `reverse` gives beyond those. `Function.apply` would be only checks for torch.func around this.
        replaying = _function(name, forward=replay_and_keep, backward=rules.reverse)
        self._apply_replay = super(torch.autograd.Function, replaying).apply  # type: ignore[misc]
        self._tensors = slice(tensor_count)
        self._transformable = _function(
            name,
            generate_vmap_rule=True,
            forward=lambda *inputs: overload(*inputs),
            setup_context=rules.keep,
            backward=rules.reverse,
            jvp=rules.jvp,
        )

    def __call__(self, *inputs: Any) -> Any:
        if not (is_compiling := _is_compiling()):
            try:
                is_unusual = _C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL or _has_torch_function(
                    inputs[0]
                )
                if not is_unusual and forward_ad._current_level < 0:
                    key, addresses, requires_grad = self.replays.describe(inputs)
                    replay = self.replays.get(key)
                else:
                    replay = None
            except (KeyError, TypeError, AttributeError, RuntimeError):
                replay = None
            if replay:
                if requires_grad and _is_grad_enabled():
                    return self._apply_replay(*inputs[self._tensors], (replay, addresses, inputs))
                return replay(addresses, inputs)
        # A registered derivative fails under torch.func, and gives zeros in forward mode.
        if _is_transformed(inputs):
            return self._transformable.apply(*inputs)
        if is_compiling or not _is_plain(inputs):
            results = self._rules.portable(*inputs) if is_exporting_to_onnx() else None
            return self.overload(*inputs) if results is None else results
        # Going through the dispatcher would double the host's time, which is most of the time on all but large maps.
        if _is_grad_enabled() and any([getattr(given, "requires_grad", False) for given in inputs]):  # noqa: C419
            results = self._direct.apply(*inputs)
        else:
            results = self._rules.run(*inputs)
        self.replays.remember(inputs, results, *self._rules.launched(*inputs))
        return results
