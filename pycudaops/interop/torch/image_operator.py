"""A PyTorch operator for a linear map of images that has no layer, since its hyperparameters come with each call."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pycudaops.extend import Op
from pycudaops.extend.caller import Caller
from pycudaops.extend.interface import gradient_of
from pycudaops.interop.torch.dispatch import Operator, Rules
from pycudaops.interop.torch.portable import PORTABLE
from pycudaops.interop.torch.replay import Queue, queue_of
from pycudaops.layers.image import with_sides

NHWC = 0, 2, 3, 1

Sides = tuple[int, int]


def is_channels_last(x: Tensor) -> bool:
    strides = x.stride()
    return len(strides) == 4 and strides[1] == 1 and strides[3] > 1


def to_nchw(y: Tensor) -> Tensor:
    """Reorder the axes of a new NHWC result in place, since autograd forbids changing a result that is a view."""
    return y.transpose_(1, 3).transpose_(2, 3)


def image_operator(name: str, parameters: str, make_op: Callable[..., Op]) -> Operator:
    """Register `NAME(x, rows, columns, channels_last, adjoint, *parameters)`, whose result has those sides.

    `make_op(small, big, layout, *parameters)` gives the map from images with the sides `small` to those with `big`.
    With `adjoint`, the operator is that map's gradient, so it gives its own derivatives of every order.
    """
    loaded: dict[Any, Any] = {}

    @lru_cache(maxsize=256)
    def caller_for(shape: tuple[int, ...], rows: int, columns: int, last: bool, adjoint: bool, *rest: Any) -> Caller:
        layout, given = "NHWC" if last else "NCHW", shape[1:3] if last else shape[2:]
        if not adjoint:
            return Caller(make_op(given, (rows, columns), layout, *rest), name, loaded=loaded)
        op = gradient_of(make_op((rows, columns), given, layout, *rest), with_sides(shape, layout, rows, columns))
        return Caller(op, name, loaded=loaded)

    def run(x: Tensor, rows: int, columns: int, last: bool, *rest: Any) -> Tensor:
        x = (x.permute(NHWC) if last else x).contiguous()
        y: Tensor = caller_for(tuple(x.shape), rows, columns, last, *rest).call((x,))[0]
        return to_nchw(y) if last else y

    def queue(x: Tensor, rows: int, columns: int, last: bool, *rest: Any) -> Queue:
        x = x.permute(NHWC) if last else x
        return queue_of(caller_for(tuple(x.shape), rows, columns, last, *rest), x)

    def fake(x: Tensor, rows: int, columns: int, last: bool, *_: Any) -> Tensor:
        count, channels = x.shape[:2]
        return (
            to_nchw(x.new_empty(count, rows, columns, channels))
            if last
            else x.new_empty(count, channels, rows, columns)
        )

    def batch(info: Any, axes: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
        x = x.movedim(axes[0], 0)
        return operator.overload(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]), 0

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, _, _, last, adjoint, *rest = inputs
        ctx.forward_arguments, ctx.reverse_arguments = inputs[1:], (*x.shape[2:], last, not adjoint, *rest)

    def reverse(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return operator(dy, *ctx.reverse_arguments), *[None] * len(ctx.reverse_arguments)

    def tangent(ctx: Any, dx: Tensor, *_: Any) -> Any:
        return operator(dx, *ctx.forward_arguments)

    def portable(x: Tensor, rows: int, columns: int, last: bool, adjoint: bool, *rest: Any) -> Any:
        op = make_op(x.shape[2:], (rows, columns), "NCHW", *rest)
        return PORTABLE[type(op)](op, x)

    schema = f"(Tensor x, SymInt rows, SymInt columns, bool channels_last, bool adjoint, {parameters}) -> Tensor"
    operator = Operator(name, schema, Rules(run, fake, batch, keep, reverse, tangent, queue, portable))
    return operator


def as_convolution_would(x: Tensor) -> Tensor:
    """Cast `x` as autocast casts the input of a convolution."""
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device)) if is_cast else x
