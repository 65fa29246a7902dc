"""A stand-in for Niklaus and Liu's `softsplat`."""

from typing import Any

import torch
from torch import Tensor

import pycudaops
from pycudaops.extend import Checker
from pycudaops.interop.torch.modules import built_in
from pycudaops.interop.torch.stand_in import is_autocast_on

Splat = built_in(pycudaops.Splat)

_EPS = 1e-7
_adding_eps, _sparing_zeros = Splat(_EPS), Splat(0.0)
_KINDS, _GUARDS = ("sum", "avg", "linear", "soft"), ("", "-addeps", "-zeroeps", "-clipeps")
_MODES = frozenset(kind + guard for kind in _KINDS for guard in _GUARDS)
_check = Checker("softsplat")


def softsplat(tenIn: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strMode: str) -> Any:
    """Splat `tenIn` along `tenFlow`. `strMode` is "sum", "avg", "linear" or "soft", and the last two use `tenMetric`.

    It may end in "-addeps", which is the default, "-zeroeps" or "-clipeps". Under autocast it runs in float32.
    """
    if strMode not in _MODES:
        raise ValueError(
            _check.complaint("strMode", strMode, f"one of {_KINDS}, which may end in one of {_GUARDS[1:]}")
        )
    kind, _, guard = strMode.partition("-")
    x = tenIn.to(torch.promote_types(tenIn.dtype, torch.float32)) if is_autocast_on(tenIn) else tenIn
    if kind == "sum":
        return _adding_eps(x, tenFlow)
    wide = torch.promote_types(x.dtype, torch.float32)  # In float16, exp overflows at 11.
    if kind == "avg":
        weights = torch.ones_like(x[:, :1], dtype=wide)
    elif tenMetric is None:
        raise TypeError(_check.complaint("tenMetric", None, f"a tensor in the mode {strMode!r}"))
    else:
        weights = tenMetric.to(wide).exp() if kind == "soft" else tenMetric.to(wide)
    if guard != "clipeps":
        return (_sparing_zeros if guard == "zeroeps" else _adding_eps)(x, tenFlow, weights)
    totals = _adding_eps(weights, tenFlow).clamp(min=_EPS)
    return (_adding_eps(x * weights, tenFlow) / totals).to(x.dtype)
