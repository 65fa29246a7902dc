"""`sort`, `argsort` and `topk` with PyTorch's signatures. A call that we cannot take is left to PyTorch's own."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pycudaops.extend.caller import Caller
from pycudaops.interop.torch.dispatch import FLOAT_TYPES, Operator, Rules, batch_first, is_ours
from pycudaops.interop.torch.portable import first_k
from pycudaops.interop.torch.replay import queue_of
from pycudaops.layers.argsort import WIDTH_LIMIT, Scatter, Sort
from pycudaops.layers.argsort.axis import with_width

_KEY_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOAT_TYPES}

_loaded: dict[Any, Any] = {}


@lru_cache(maxsize=256)
def _sorter(k: int | None, dim: int, descending: bool) -> Caller:
    return Caller(Sort(k, descending, dim, "int64"), "sort", loaded=_loaded)


@lru_cache(maxsize=256)
def _scatterer(dim: int, shape: tuple[int, ...]) -> Caller:
    return Caller(Scatter(None, shape, dim), "sort", loaded=_loaded)


# The operators' `dim` is negative, so a batch can lead the other axes.


def _run(x: Tensor, k: int | None, dim: int, descending: bool) -> Any:
    return _sorter(k, dim, descending).call((x.contiguous(),))[0]


def _fake(x: Tensor, k: int | None, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    shape = x.shape if k is None else with_width(x.shape, dim, k)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _batch(info: Any, axes: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Any, Any]:
    return _first_k.overload(x.movedim(axes[0], 0), *rest), (0, 0)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, ctx.dim, _ = inputs
    ctx.width = x.shape[ctx.dim]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])
    ctx.save_for_forward(output[1])


def _reverse(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    return None if dy is None else _scatter(dy, *ctx.saved_tensors, ctx.width, ctx.dim), None, None, None


_first_k = Operator(
    "first_k",
    "(Tensor x, SymInt? k, int dim, bool descending) -> (Tensor, Tensor)",
    Rules(
        _run,
        _fake,
        _batch,
        _keep,
        _reverse,
        jvp=lambda ctx, tangent, *_: (tangent.gather(ctx.dim, *ctx.saved_tensors), None),
        queue=lambda x, *rest: queue_of(_sorter(*rest), x),
        portable=first_k,
    ),
)


def _run_scatter(dy: Tensor, indices: Tensor, width: int, dim: int) -> Any:
    return _scatterer(dim, with_width(dy.shape, dim, width)).call((dy.contiguous(), indices.contiguous()))[0]


def _batch_scatter(info: Any, axes: tuple[Any, ...], dy: Tensor, indices: Tensor, *rest: int) -> tuple[Tensor, int]:
    return _scatter.overload(*batch_first(info.batch_size, (dy, indices), axes), *rest), 0


def _keep_scatter(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, indices, ctx.width, ctx.dim = inputs
    ctx.save_for_backward(indices)
    ctx.save_for_forward(indices)


_scatter: Operator = Operator(
    "first_k_backward",
    "(Tensor dy, Tensor indices, SymInt width, int dim) -> Tensor",
    Rules(
        _run_scatter,
        lambda dy, indices, width, dim: dy.new_empty(with_width(dy.shape, dim, width)),
        _batch_scatter,
        _keep_scatter,
        backward=lambda ctx, ddx: (ddx.gather(ctx.dim, *ctx.saved_tensors), None, None, None),
        jvp=lambda ctx, tangent, *_: _scatter(tangent, *ctx.saved_tensors, ctx.width, ctx.dim),
    ),
)


def _sorted(x: Any, k: int | None, dim: int, descending: bool) -> tuple[Tensor, Tensor] | None:
    """Return None for bad arguments, and for the few good ones that our kernels do not take."""
    if not (is_ours(x, _KEY_TYPES) and type(dim) is int and type(descending) is bool and -x.ndim <= dim < x.ndim):
        return None
    if x.shape[dim] >= WIDTH_LIMIT or not (k is None or 0 <= k <= x.shape[dim]):
        return None
    dim = dim % x.ndim - x.ndim
    if dim < -1 and x.stride(dim) == 1 and (rows := x.movedim(dim, -1)).is_contiguous():
        # Memory already has this axis last, so nothing need be transposed. PyTorch's `topk` is always contiguous.
        values, indices = (result.movedim(-1, dim) for result in _first_k(rows, k, -1, descending))
        return (values, indices) if k is None else (values.contiguous(), indices.contiguous())
    results: tuple[Tensor, Tensor] = _first_k(x, k, dim, descending)
    return results


def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False, *, out: Any = None) -> Any:
    """`torch.sort`. It is always stable."""
    results = _sorted(input, None, dim, descending) if out is None and type(stable) is bool else None
    if results is None:
        return torch.sort(input, dim=dim, descending=descending, stable=stable, out=out)
    return torch.return_types.sort(results)


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False, *, out: Any = None) -> Tensor:
    """`torch.argsort`. It is always stable."""
    results = _sorted(input, None, dim, descending) if out is None and type(stable) is bool else None
    if results is None:
        return torch.argsort(input, dim=dim, descending=descending, stable=stable, out=out)
    return results[1]


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, out: Any = None) -> Any:
    """`torch.topk`. It is always sorted, and the lower index comes first among equals."""
    is_usual = out is None and type(sorted) is bool and type(k) in (int, torch.SymInt)
    results = _sorted(input, k, dim, largest) if is_usual else None
    if results is None:
        return torch.topk(input, k, dim, largest, sorted, out=out)
    return torch.return_types.topk(results)
