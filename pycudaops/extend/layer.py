"""`Layer`: an operator's hyperparameters, and what `bprop` needs from the last `fprop`."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from pycudaops.core.arguments import Checker
from pycudaops.core.elements import Shape
from pycudaops.core.errors import name_owner
from pycudaops.core.hyperparameters import Hyperparameters
from pycudaops.extend.caller import Caller
from pycudaops.extend.interface import gradient_interface, gradient_of
from pycudaops.extend.op import Op
from pycudaops.runtime.arrays import view

OpType = TypeVar("OpType", bound=Op)

_KEPT_GRADIENTS = 256  # one for each shape of the input


class Layer(Hyperparameters, Generic[OpType]):
    """Derive from `Layer[YourOp]`. The constructor keeps each argument in an attribute of its name, and passes the op.

    Those attributes cannot be changed, and they are all that `repr` shows and a pickle holds.
    """

    _is_base = True

    def __init__(self, op: OpType) -> None:
        if not isinstance(op, Op):
            raise TypeError(f"{type(self).__name__}: op is {op!r}, but must be an instance of an Op")
        self.op = op
        self._forward, self._gradient = Caller(op, type(self).__name__), gradient_interface(type(op))
        self._backward: dict[Shape | None, Caller] = {}
        self._last = _LastCall()

        # The gradient takes some of a call's values, which are its inputs, results and scalars.
        forward, backward = self._forward.interface, self._gradient
        names = (*forward.inputs, *forward.results, *forward.scalars)
        self._kept = {name: names.index(name) for name in (*backward.inputs[1:], *backward.scalars)} if backward else {}

    def fprop(
        self,
        *inputs: Any,
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        inference: bool = False,
        **named: Any,
    ) -> Any:
        """Return `out = alpha * layer(*inputs) + beta * out`. With `inference`, nothing is kept for `bprop`."""
        arrays, scalars = self._forward.bind(inputs, named)
        return self._fprop(arrays, out, alpha, beta, inference, scalars)

    def bprop(
        self,
        dy: Any,
        *,
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        input_shape: Shape | None = None,
        **named: Any,
    ) -> Any:
        """Return `out = alpha * dx + beta * out`, where `dx` is the gradient with respect to the input.

        What else the gradient takes is by default that of the last `fprop`, and can be given by name. The input's shape
        comes from `input_shape`, else `out`, else the last `fprop`.
        """
        if self._gradient is None:
            raise TypeError(f"{type(self).__name__}: there is no bprop, since {type(self.op).__name__} has no gradient")
        if "input_shape" in self._gradient.fields:
            first = out[0] if isinstance(out, tuple | list) and out else out
            backward = self._backward_for(self._find_input_shape(input_shape, first, dy))
        else:
            backward = self._backward_for(self._given_shape(input_shape))
        for name in self._kept:
            if name not in named and (name not in self._gradient.optional or self._last.values):
                named[name] = self._recall(name)
        arrays, scalars = backward.bind((dy,), named)
        return backward.call(arrays, out, alpha, beta, scalars)[0]

    def _fprop(
        self,
        inputs: tuple[Any, ...],
        out: Any,
        alpha: float,
        beta: float,
        inference: bool,
        scalars: tuple[Any, ...] = (),
    ) -> Any:
        results, input_shape = self._forward.call(inputs, out, alpha, beta, scalars)
        if not inference:
            self._last.input_shape = input_shape
            if self._kept:
                values = inputs + (results if type(results) is tuple else (results,)) + scalars
                self._last.values = {name: values[position] for name, position in self._kept.items()}
        return out if type(out) is tuple else results

    def _recall(self, name: str) -> Any:
        """Return one of the values of the last `fprop`."""
        if name not in self._last.values:
            raise ValueError(f"{type(self).__name__}: bprop needs {name}: give {name}=, or call fprop first")
        return self._last.values[name]

    def _backward_for(self, input_shape: Shape | None) -> Caller:
        caller = self._backward.get(input_shape)
        if caller is None:
            if len(self._backward) >= _KEPT_GRADIENTS:
                self._backward.clear()
            gradient = gradient_of(self._forward.op, input_shape)
            caller = self._backward[input_shape] = Caller(
                gradient, type(self).__name__, input_shape, self._forward.loaded
            )
        return caller

    def _given_shape(self, input_shape: Any) -> Shape | None:
        return None if input_shape is None else Checker(self).shape("input_shape", input_shape)

    def _shape_of(self, array: Any, name: str) -> Shape:
        try:
            return view(array, name).traits.shape
        except (ValueError, TypeError) as error:
            name_owner(error, type(self).__name__)
            raise

    def _find_input_shape(self, input_shape: Any, out: Any, dy: Any) -> Shape:
        if input_shape is not None:
            return Checker(self).shape("input_shape", input_shape)
        return self._default_input_shape(dy) if out is None else self._shape_of(out, "out")

    def _default_input_shape(self, dy: Any) -> Shape:
        if self._last.input_shape is None:
            raise ValueError(
                f"{type(self).__name__}: bprop needs the input's shape: give input_shape or out, or call fprop"
            )
        return self._last.input_shape


class _LastCall:
    """It is apart from the layer, where setting an attribute goes through a check that takes time."""

    def __init__(self) -> None:
        self.input_shape: Shape | None = None
        self.values: Mapping[str, Any] = {}
