"""What the stand-ins share. Each does what its original does, and where it cannot, it calls the original."""

import functools
import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from pycudaops.interop.torch.dispatch import is_exporting_to_onnx

FLOAT_TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}

# The last two are plain tensors as PyTorch's tracers show them. Any other subclass has behaviour of its own.
_TENSOR_CLASSES = Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_ours(x: Any, types: set[torch.dtype]) -> bool:
    """Whether `x` is a plain, dense tensor of one of `types`, on a device that our operators run on."""
    if type(x) not in _TENSOR_CLASSES or x.dtype not in types:
        return False
    return bool((x.is_cuda or x.is_cpu) and x.layout == torch.strided and not x.is_nested)


def is_on_a_card(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cuda


def is_recorded_for_any_size(x: Tensor) -> bool:
    """Whether this call goes into a program that may later run on other sizes than those of `x`.

    A size that Python worked out would be a constant there. `torch.compile` is safe, as it checks and compiles again.
    """
    if torch.compiler.is_dynamo_compiling():
        # In PyTorch 2.11, `is_exporting()` is true under `torch.compile` too. The flag behind it is right.
        return getattr(torch.compiler, "_is_exporting_flag", False)
    if torch._C._get_tracing_state():  # This is `torch.jit.is_tracing()`, in a tenth of the time.
        return True
    return type(x) is not Tensor and (is_exporting_to_onnx() or any(type(side) is not int for side in x.shape))


def as_int(value: Any) -> Any:
    """Return an `int` for what PyTorch takes as one, such as NumPy's integers, and anything else as it is."""
    if type(value) is int or isinstance(value, bool):
        return value
    is_number = isinstance(value, Tensor) and value.ndim == 0 and value.dtype in (torch.int32, torch.int64)
    if isinstance(value, Integral) or (is_number and not is_recorded_for_any_size(value)):
        return operator.index(value)
    return value


def also_named(**names: str) -> Callable[[_Function], _Function]:
    """Let a function take each of these keywords for the parameter that it names, as its original does."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def renaming(*arguments: Any, **keywords: Any) -> Any:
            for alias in [keyword for keyword in keywords if keyword in names] if keywords else ():
                if names[alias] not in keywords:
                    keywords[names[alias]] = keywords.pop(alias)
            return function(*arguments, **keywords)

        return cast(_Function, renaming)

    return decorate


def scripted_as(operator_name: str) -> Callable[[_Function], _Function]:
    """Have `torch.jit.script` compile calls of a function to one of PyTorch's own operators."""

    def decorate(function: _Function) -> _Function:
        torch.jit._builtins._register_builtin(function, operator_name)
        return function

    return decorate


def is_autocast_on(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def promoted_under_autocast(tensors: Sequence[Any]) -> Sequence[Any]:
    """Under autocast some operators give float32 and others 16 bits. A product of the two has the wider type."""
    if not all(isinstance(x, Tensor) for x in tensors) or all(x.dtype == tensors[0].dtype for x in tensors):
        return tensors
    widest = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    return [x.to(widest) for x in tensors] if is_autocast_on(tensors[0]) else tensors


def as_convolution_would(x: Tensor) -> Tensor:
    """Cast `x` as autocast casts the input of a convolution."""
    is_cast = is_autocast_on(x) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("cuda" if x.is_cuda else "cpu")) if is_cast else x
