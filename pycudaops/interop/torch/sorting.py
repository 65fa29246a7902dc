"""`sort`, `argsort` and `topk` with PyTorch's signatures. A call that we cannot take is left to PyTorch's own."""

from typing import Any

import torch
from torch import Tensor

from pycudaops.core.elements import Shape
from pycudaops.core.geometry import with_width
from pycudaops.extend.caller import Owner
from pycudaops.extend.derivatives import Unwanted
from pycudaops.interop.torch.binding import Binding
from pycudaops.interop.torch.settings import Request, Settings, SettingsFormat
from pycudaops.interop.torch.stand_in import FLOAT_TYPES, also_named, as_int, is_ours, scripted_as
from pycudaops.layers.argsort import WIDTH_LIMIT, Sort

_KEY_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOAT_TYPES}

_with_numpy_names = also_named(axis="dim", x="input", a="input", x1="input")


class _SortSettings(SettingsFormat):
    """`dim` is negative, so it names the same axis when a batch leads the others."""

    reads_shape = False
    forward_schema, backward_schema = "SymInt? k, int dim, bool descending", "SymInt width, int dim"
    _owner = Owner("sort")

    def read_forward(self, settings: Settings, shape: Shape) -> Request:
        k, dim, descending = settings
        return Request(Sort(k, descending, dim, "int64"), self._owner)

    def read_backward(self, settings: Settings, shape: Shape) -> Request:
        width, dim = settings  # The indices say all that the gradient needs to know of `k` and of the direction.
        return Request(Sort(None, False, dim, "int64"), self._owner, input_shape=with_width(shape, dim, width))

    def to_backward(self, settings: Settings, shape: Shape, unwanted: Unwanted) -> Settings:
        return shape[settings[1]], settings[1]

    def to_forward(self, settings: Settings, shape: Shape) -> Settings:
        return None, settings[1], False


_first_k = Binding("first_k", "sort", Sort, _SortSettings()).forward


def _sorted(x: Any, k: Any, dim: Any, descending: Any) -> tuple[Tensor, Tensor] | None:
    """Return None for bad arguments, and for the few good ones that our kernels do not take."""
    dim = as_int(dim)
    if not (is_ours(x, _KEY_TYPES) and type(dim) is int and type(descending) is bool and -x.ndim <= dim < x.ndim):
        return None
    # A comparison with a free size would tie an exported program to its outcome. The op checks again when it runs.
    if type(width := x.shape[dim]) is int and (width >= WIDTH_LIMIT or (type(k) is int and k > width)):
        return None
    dim = dim % x.ndim - x.ndim
    if dim < -1 and x.stride(dim) == 1 and (rows := x.movedim(dim, -1)).is_contiguous():
        # Memory already has this axis last, so nothing need be transposed. PyTorch's `topk` is always contiguous.
        values, indices = (result.movedim(-1, dim) for result in _first_k(rows, k, -1, descending))
        return (values, indices) if k is None else (values.contiguous(), indices.contiguous())
    results: tuple[Tensor, Tensor] = _first_k(x, k, dim, descending)
    return results


def _always(stable: Any) -> Any:
    """What PyTorch sorts for us is stable too. A bad argument goes to it as it is, to be refused."""
    return True if stable is None or type(stable) is bool else stable


@scripted_as("aten::sort")
@_with_numpy_names
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False, *, out: Any = None) -> Any:
    """`torch.sort`. It is always stable."""
    results = _sorted(input, None, dim, descending) if out is None and _always(stable) is True else None
    if results is None:
        return torch.sort(input, dim=dim, descending=descending, stable=_always(stable), out=out)
    return torch.return_types.sort(results)


@scripted_as("aten::argsort")
@_with_numpy_names
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False, *, out: Any = None) -> Tensor:
    """`torch.argsort`. It is always stable."""
    results = _sorted(input, None, dim, descending) if out is None and _always(stable) is True else None
    if results is None:
        return torch.argsort(input, dim=dim, descending=descending, stable=_always(stable), out=out)
    return results[1]


@scripted_as("aten::topk")
@_with_numpy_names
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, out: Any = None) -> Any:
    """`torch.topk`. It is always sorted, and the lower index comes first among equals."""
    k = as_int(k)
    is_usual = out is None and type(sorted) is bool and (k >= 0 if type(k) is int else type(k) is torch.SymInt)
    results = _sorted(input, k, dim, largest) if is_usual else None
    if results is None:
        return torch.topk(input, k, dim, largest, sorted, out=out)
    return torch.return_types.topk(results)
