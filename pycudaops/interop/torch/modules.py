"""Derives a `torch.nn.Module` class from a layer's class."""

import functools
import inspect
import itertools
import json
import threading
import typing
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from pycudaops.core.hyperparameters import Hyperparameters, defining_class, hyperparameters_of
from pycudaops.core.names import snake_case
from pycudaops.extend import Layer, Op
from pycudaops.extend.interface import REQUIRED, Interface
from pycudaops.interop.torch.binding import Binding, is_channels_last
from pycudaops.interop.torch.dispatch import forward_ad
from pycudaops.interop.torch.portable import PORTABLE
from pycudaops.interop.torch.settings import CHANNELS_LAST, LayerSettings
from pycudaops.interop.torch.stand_in import promoted_under_autocast

_PUBLIC_MODULE = __package__  # where pickles look for our own modules

_classes: dict[type, Any] = {}
_classes_lock = threading.RLock()


def _as_json(layer: Layer[Any], **changes: str) -> str:
    def plain(value: object) -> object:
        if not isinstance(value, np.generic):
            rule = "numbers, strings, None, or tuples of those"
            raise TypeError(
                f"{type(layer).__name__}: a hyperparameter is {value!r}, but for PyTorch they must be {rule}"
            )
        return value.item()

    return json.dumps(hyperparameters_of(layer) | changes, default=plain)


class LayerBinding(Binding):
    """The operators of a layer. They are named after its class, unless `name` is given. Errors begin with `owner`."""

    format: LayerSettings

    def __init__(self, layer_class: type, name: str | None = None, owner: str | None = None) -> None:
        op_class, owner = _op_class(layer_class), owner or layer_class.__name__
        super().__init__(name or snake_case(owner), owner, op_class, LayerSettings(owner, layer_class, op_class))
        derivatives, forward = self.derivatives, self.derivatives.forward
        self.result_count, self.adapts_layout = len(forward.results), op_class.adapts_layout
        self.of_one_type = [forward.inputs.index(name) for name in op_class.inputs_of_one_type]
        self.without_gradient = [
            (place, name)
            for place, name in enumerate((*forward.inputs, *forward.scalars))
            if name in (*derivatives.inputs_that_lose_gradients, *forward.scalars)
        ]

    def forget(self) -> None:
        self.format.forget()
        super().forget()


class LayerModule(Hyperparameters, torch.nn.Module):
    """Its hyperparameters are its layer's. A pickle holds them, `_settings`, and all that any module's pickle does."""

    _layer_class: ClassVar[Any]
    _binding: ClassVar[LayerBinding]
    _is_users: ClassVar[bool] = False
    layout: str
    _settings: str
    _channels_last_settings: str

    __getstate__, __repr__ = torch.nn.Module.__getstate__, torch.nn.Module.__repr__

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A layer may have gained hyperparameters since the pickle was made, and they then have their defaults.
        gained = [name for name in self._hyperparameter_names() if name not in state]
        defaults = {name: getattr(self._binding.format.layer(state["_settings"]), name) for name in gained}
        torch.nn.Module.__setstate__(self, defaults | state)  # type: ignore[no-untyped-call]

    def __init__(self, layer: Layer[Any]) -> None:
        super().__init__()
        vars(self).update(hyperparameters_of(layer), _settings=_as_json(layer))
        if self._binding.adapts_layout:
            self._channels_last_settings = _as_json(layer, layout=CHANNELS_LAST.get(self.layout, self.layout))
        if self._is_users:
            self._binding.forget()  # so that an edit to its kernels takes effect, as for a new layer

    @classmethod
    def _hyperparameter_names(cls) -> tuple[str, ...]:
        names: tuple[str, ...] = cls._layer_class._hyperparameter_names()
        return names

    def extra_repr(self) -> str:
        return self._describe_hyperparameters()

    def _call_operator(self, *arguments: Any) -> Any:
        binding = type(self)._binding  # PyTorch 2.6 exports a class's attribute only by this route.
        if binding.without_gradient:
            arguments = self._refuse_lost_gradients(arguments)
        if binding.of_one_type:
            promoted = promoted_under_autocast([arguments[place] for place in binding.of_one_type])
            by_place = dict(zip(binding.of_one_type, promoted))  # noqa: B905 (PyTorch 2.6 cannot compile `strict`)
            arguments = tuple(by_place.get(place, given) for place, given in enumerate(arguments))
        x, settings = arguments[0], self._settings
        if binding.adapts_layout and isinstance(x, Tensor) and is_channels_last(x) and self.layout in CHANNELS_LAST:
            settings = self._channels_last_settings
        results, count = binding.forward(*arguments, settings), binding.result_count
        # A tracer's proxy is no tuple.
        return results if count == 1 or type(results) is tuple else tuple(results[i] for i in range(count))

    def _refuse_lost_gradients(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the arguments, with a number for each scalar that is a tensor."""
        binding = type(self)._binding
        for place, name in binding.without_gradient:
            if isinstance(given := arguments[place], Tensor):
                is_scalar = name in binding.derivatives.forward.scalars
                has_tangent = is_scalar and forward_ad.unpack_dual(given).tangent is not None
                if has_tangent or (given.requires_grad and torch.is_grad_enabled()):
                    binding.require_gradient_for(name)
                if is_scalar:
                    arguments = *arguments[:place], given.item(), *arguments[place + 1 :]
        return arguments


def _op_class(layer_class: type) -> type[Op]:
    bases = (base for kind in layer_class.__mro__ for base in vars(kind).get("__orig_bases__", ()))
    found = next((kind for base in bases for kind in typing.get_args(base) if isinstance(kind, type)), object)
    if not issubclass(found, Op):
        name = layer_class.__name__
        raise TypeError(f"module_for: {name} must name its operator's class, as in `class {name}(Layer[YourOp])`")
    return found


def _forward_method(interface: Interface) -> Any:
    """Return a `forward` with real parameters, since torch.fx reads them from the code. The names are identifiers."""
    parameters = [f"{name}=None" if name in interface.optional else name for name in interface.inputs]
    scalars = [
        name if default is REQUIRED else f"{name}=_defaults[{name!r}]" for name, default in interface.scalars.items()
    ]
    scope: dict[str, Any] = {"__name__": __name__, "_defaults": interface.scalars}
    exec(
        f"def forward(self, {', '.join([*parameters, *['*'] * bool(scalars), *scalars])}):\n"
        f"    return self._call_operator({', '.join([*interface.inputs, *interface.scalars])})",
        scope,
    )
    return scope["forward"]


def _derive(layer_class: Any, binding: LayerBinding, **members: Any) -> Any:
    @functools.wraps(layer_class.__init__, assigned=("__name__",), updated=())
    def construct(self: LayerModule, *arguments: Any, **keywords: Any) -> None:
        LayerModule.__init__(self, layer_class(*arguments, **keywords))

    members |= {"__init__": construct, "__doc__": inspect.getdoc(layer_class), "__module__": _PUBLIC_MODULE}
    members |= {
        "_layer_class": layer_class,
        "_binding": binding,
        "forward": _forward_method(binding.derivatives.forward),
    }
    return _classes.setdefault(layer_class, type(layer_class.__name__, (LayerModule,), members))


def built_in(layer_class: type) -> Any:
    """Return the module class of one of our layers, which must be exported under the layer's name."""
    return _derive(layer_class, LayerBinding(layer_class))


def restore_module(layer_class: type) -> Any:
    """Pickles of users' modules name this function, since no Python module has their classes."""
    return object.__new__(module_for(layer_class))


def _reduce(self: LayerModule, protocol: int) -> Any:
    if type(self) is not _classes[self._layer_class]:
        return object.__reduce_ex__(self, protocol)  # A subclass is found by its name.
    return restore_module, (self._layer_class,), self.__getstate__()  # type: ignore[no-untyped-call]


def module_for(layer_class: type[Layer[Any]], *, portable: Callable[..., Any] | None = None) -> Any:
    """Return the `torch.nn.Module` class for a layer, which takes the layer's arguments.

    The first call registers `torch.ops.pycudaops.user_NAME` and `user_NAME_backward`, with the class's name in snake
    case. A later class of the same name gets `user_NAME_2`.

    `portable(op, *inputs, **scalars)` computes the results with PyTorch's own operators, for an export to ONNX.
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, Layer)):
        raise TypeError(f"module_for: layer_class is {layer_class!r}, but must be a subclass of pycudaops.extend.Layer")
    with _classes_lock:
        if portable:
            PORTABLE[_op_class(layer_class)] = portable
        if layer_class in _classes:
            return _classes[layer_class]
        if (defining := defining_class(layer_class)) is layer_class:
            names = (f"user_{snake_case(layer_class.__name__)}{f'_{n}' * (n > 1)}" for n in itertools.count(1))
            binding = LayerBinding(layer_class, next(name for name in names if not hasattr(torch.ops.pycudaops, name)))
        else:
            binding = module_for(defining)._binding
        return _derive(layer_class, binding, _is_users=True, __reduce_ex__=_reduce)
