"""The last arguments of a PyTorch operator, which say which op it runs. Exported programs hold them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import Shape
from pycudaops.extend import Op
from pycudaops.extend.caller import Owner
from pycudaops.extend.derivatives import Unwanted, gradient_of
from pycudaops.layers.image import with_sides

Settings = tuple[Any, ...]
Sides = tuple[int, ...]

CHANNELS_LAST = {"NCHW": "channels_last", "NCDHW": "channels_last_3d"}
"""Each may be the `layout` in a layer's settings. Its op then runs as NHWC or NDHWC, on tensors in PyTorch's order."""

_PLANNED_LAYOUTS = {"channels_last": "NHWC", "channels_last_3d": "NDHWC"}

_UNWANTED = "unwanted results"  # No hyperparameter can have this name.


def channels_to_end(shape: Shape) -> Shape:
    return (shape[0], *shape[2:], shape[1]) if len(shape) > 1 else shape


class Request(NamedTuple):
    """What the settings of a call ask for. `op` is the forward one, whichever pass is to run."""

    op: Op
    owner: Owner
    is_channels_last: bool = False
    input_shape: Shape | None = None  # of the forward pass, in PyTorch's order of axes. Only a backward pass has it.
    unwanted: Unwanted = ()


class SettingsFormat(ABC):
    """How one family of operators spells its settings. In each method, `shape` is that of the call's first tensor.

    Under PyTorch's compiler, sizes and settings may be symbolic.
    """

    reads_shape = True
    """Whether the forward op depends on `shape`."""

    forward_schema: str
    backward_schema: str | None
    """It is None if the forward operator also runs the gradient, when its settings say so."""

    @abstractmethod
    def read_forward(self, settings: Settings, shape: Shape) -> Request: ...

    def read_backward(self, settings: Settings, shape: Shape) -> Request:
        raise NotImplementedError

    @abstractmethod
    def to_backward(self, settings: Settings, shape: Shape, unwanted: Unwanted) -> Settings:
        """Return the settings of the gradient of a forward call."""

    @abstractmethod
    def to_forward(self, settings: Settings, shape: Shape) -> Settings:
        """Return the settings of the forward call that a backward one is the gradient of."""


def _tuples_for_lists(value: Any) -> Any:
    return tuple(map(_tuples_for_lists, value)) if isinstance(value, list) else value


@lru_cache(maxsize=1024)
def _with_unwanted(text: str, unwanted: Unwanted) -> str:
    return json.dumps(json.loads(text) | {_UNWANTED: unwanted})


class LayerSettings(SettingsFormat):
    """A layer's hyperparameters as JSON. One string costs the dispatcher less than seven lists would."""

    reads_shape = False
    forward_schema, backward_schema = "str settings", "str settings, SymInt[] input_shape"

    def __init__(self, owner: str, layer_class: type, op_class: type[Op]) -> None:
        self._owner, self._layer_class, self._adapts_layout = owner, layer_class, op_class.adapts_layout
        self._read = BoundedCache[str, tuple[Any, Request]](limit=256)

    def layer(self, text: str) -> Any:
        return (self._read.get(text) or self._parse(text))[0]

    def forget(self) -> None:
        self._read.clear()

    def _parse(self, text: str) -> tuple[Any, Request]:
        hyperparameters = {name: _tuples_for_lists(value) for name, value in json.loads(text).items()}
        unwanted = hyperparameters.pop(_UNWANTED, ())
        if is_channels_last := self._adapts_layout and hyperparameters["layout"] in _PLANNED_LAYOUTS:
            hyperparameters["layout"] = _PLANNED_LAYOUTS[hyperparameters["layout"]]
        layer = self._layer_class(**hyperparameters)
        request = Request(layer.op, Owner(self._owner), is_channels_last, unwanted=unwanted)
        return self._read.keep(text, (layer, request))

    def read_forward(self, settings: Settings, shape: Shape) -> Request:
        return (self._read.get(settings[0]) or self._parse(settings[0]))[1]

    def read_backward(self, settings: Settings, shape: Shape) -> Request:
        return self.read_forward(settings, shape)._replace(input_shape=tuple(settings[1]))

    def to_backward(self, settings: Settings, shape: Shape, unwanted: Unwanted) -> Settings:
        return _with_unwanted(settings[0], unwanted) if unwanted else settings[0], shape

    def to_forward(self, settings: Settings, shape: Shape) -> Settings:
        return settings[:1]


class ImageSettings(SettingsFormat):
    """For a linear map of images whose parameters come with each call, as those of a function do.

    The settings are the result's `sides`, whether channels are last in memory, whether this is the map's gradient, and
    the `parameters`. A tensor with fewer sides has the last of those. `make_op(given, made, layout, *parameters)` gives
    the map from the sides `given` to the sides `made`.
    """

    backward_schema = None

    def __init__(
        self, owner: str, parameters: str, make_op: Callable[..., Op], sides: tuple[str, ...] = ("rows", "columns")
    ) -> None:
        sizes = ", ".join(f"SymInt {side}" for side in sides)
        self.forward_schema = f"{sizes}, bool channels_last, bool adjoint, {parameters}"
        self._owner, self._make_op, self._side_count = Owner(owner), make_op, len(sides)

    def read_forward(self, settings: Settings, shape: Shape) -> Request:
        is_channels_last, is_adjoint, *parameters = settings[self._side_count :]
        count = min(max(len(shape) - 2, 1), self._side_count)  # The op refuses a shape that has another number.
        sides, letters = settings[self._side_count - count : self._side_count], "DHW"[-count:]
        layout = f"N{letters}C" if is_channels_last else f"NC{letters}"
        if not is_adjoint:
            return Request(self._make_op(shape[2:], sides, layout, *parameters), self._owner, is_channels_last)
        input_shape = with_sides(channels_to_end(shape) if is_channels_last else shape, layout, *sides)
        forward = self._make_op(sides, shape[2:], layout, *parameters)
        return Request(gradient_of(forward, input_shape), self._owner, is_channels_last)

    def to_backward(self, settings: Settings, shape: Shape, unwanted: Unwanted = ()) -> Settings:
        count = self._side_count
        return *(1, 1, *shape[2:])[-count:], settings[count], not settings[count + 1], *settings[count + 2 :]

    to_forward = to_backward
