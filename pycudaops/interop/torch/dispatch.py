"""One registered PyTorch operator, and the three routes that a call of it can take.

Choosing a route quickly needs private calls of PyTorch's. Where one is missing, a slower public route is taken.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor

forward_ad: Any = torch.autograd.forward_ad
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

        self._run = rules.run
        self._direct = _function(name, forward=run_and_keep, backward=rules.backward)
        self._transformable = _function(
            name,
            generate_vmap_rule=True,
            forward=lambda *inputs: overload(*inputs),
            setup_context=rules.setup_context,
            backward=rules.backward,
            jvp=rules.jvp,
        )

    def __call__(self, *inputs: Any) -> Any:
        # A registered derivative fails under torch.func, and gives zeros in forward mode.
        if _is_transformed(inputs):
            return self._transformable.apply(*inputs)
        if torch.compiler.is_compiling() or not _is_plain(inputs):
            return self.overload(*inputs)
        # Going through the dispatcher would double the host's time, which is most of the time on all but large maps.
        if torch.is_grad_enabled() and any(getattr(given, "requires_grad", False) for given in inputs):
            return self._direct.apply(*inputs)
        return self._run(*inputs)
