"""`Layer`: an operator's hyperparameters, and what `bprop` needs from the last `fprop`."""

from collections.abc import Collection
from itertools import zip_longest
from typing import Any, Generic, TypeVar

from pycudaops.core.arguments import Checker
from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import Shape
from pycudaops.core.errors import arguments_of, name_owner
from pycudaops.core.hyperparameters import Hyperparameters
from pycudaops.core.picking import picker
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.caller import KEPT_SHAPES, Caller, Owner
from pycudaops.extend.derivatives import Unwanted, derivatives_of, gradient_of
from pycudaops.extend.op import Op
from pycudaops.runtime.arrays import as_left_on, current_stream, library_of
from pycudaops.runtime.arrays.base import Stream, Traits

OpType = TypeVar("OpType", bound=Op)

_NONE = type(None)  # Looking for None itself would compare arrays with it, element by element.


class Layer(Hyperparameters, Generic[OpType]):
    """Derive from `Layer[YourOp]`. The constructor keeps each argument in an attribute of its name, and passes the op.

    Those attributes cannot be changed, and they are all that `repr` shows and a pickle holds.
    """

    _is_base = True

    def __init__(self, op: OpType) -> None:
        if not isinstance(op, Op):
            raise TypeError(f"{type(self).__name__}: op is {op!r}, but must be an instance of an Op")
        self.op, self._owner, self._last = op, Owner(type(self).__name__), _LastCall()
        self._derivatives = derivatives = derivatives_of(type(op))
        self._forward = Caller(op, self._owner)
        self._backward = BoundedCache[tuple[Shape | None, Unwanted], Caller](KEPT_SHAPES)
        self._gradient_takes_shape = derivatives.gradient and "input_shape" in derivatives.gradient.fields

        # Where each value that the gradient takes is among a call's inputs, results and scalars.
        forward, ignored = derivatives.forward, getattr(op, "gradient_ignores", ())
        names = (*forward.inputs, *forward.results, *forward.scalars)
        self._kept = tuple(name for name in derivatives.kept if name not in ignored)
        self._pick_kept = picker([names.index(name) for name in self._kept])
        self._takes_kept_in_order = derivatives.gradient and derivatives.gradient.inputs[1:] == self._kept
        self._kept_names, optional = set(self._kept), derivatives.gradient.optional if derivatives.gradient else ()
        self._pick_required = picker([place for place, name in enumerate(self._kept) if name not in optional])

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
        scalars: tuple[Any, ...] = ()
        if named or len(inputs) != self._forward.needs_no_binding:
            inputs, scalars = self._forward.bind(inputs, named)
        results, input_shape = self._forward.call(inputs, out, alpha, beta, scalars)
        if not inference:
            self._last.input_shape = input_shape
            if self._kept:
                made = results if type(results) is tuple else (results,)
                # Once it is blended, an array no longer holds the result that the gradient needs.
                values = inputs + (made if alpha == 1 and not beta else (None,) * len(made)) + scalars
                self._last.values, self._last.stream = self._pick_kept(values), current_stream(inputs[0])
        return out if type(out) is tuple else results

    def bprop(
        self,
        dy: Any,
        *more: Any,
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        input_shape: Shape | None = None,
        wanted: Collection[str] | None = None,
        **named: Any,
    ) -> Any:
        """Return `out = alpha * dx + beta * out` for each input's gradient `dx`, given the gradients of the results.

        What else the gradient op takes is by default that of the last `fprop`, and can be given by name. The first
        input's shape comes from `input_shape`, else `out`, else the last `fprop`. With `wanted`, only the inputs that
        it names get a gradient, and the others get None.
        """
        kept, stream = self._last.values, self._last.stream
        # Small calls spend their time here, so the usual two pass on what was kept, or what is given, as it is.
        if not self._takes_kept_in_order or more:
            is_usual = False
        elif named:
            kept = tuple(map(named.get, self._kept))
            is_usual = named.keys() == self._kept_names and _NONE not in map(type, self._pick_required(kept))
        else:
            is_usual = len(kept) == len(self._kept) and (stream is None or stream == current_stream(dy))
        if not is_usual:
            if more:
                self._name_gradients(more, named)
            for name, value in zip_longest(self._kept, self._last.values):
                if named.get(name) is None:
                    self._recall(name, value, named)
        if self._gradient_takes_shape:
            shape: Shape | None = self.find_input_shape(dy, out, input_shape)
        else:
            shape = None if input_shape is None else Checker(self).shape("input_shape", input_shape)
        key = shape, () if wanted is None else self._unwanted(wanted)
        backward = self._backward.get(key) or self._backward.keep(key, self._new_backward(*key))
        inputs, scalars = ((dy, *kept), ()) if is_usual else backward.bind((dy,), named)
        return backward.call(inputs, out, alpha, beta, scalars)[0]

    def find_input_shape(self, dy: Any, out: Any = None, input_shape: Shape | None = None) -> Shape:
        """Return the shape of the first input, as `bprop` finds it from these of its arguments."""
        if input_shape is not None:
            return Checker(self).shape("input_shape", input_shape)
        if type(out) in (tuple, list):
            primals = self._derivatives.outgoing.values()
            out = dict(zip(primals, out, strict=False)).get(self._derivatives.forward.inputs[0])
        return self.default_input_shape(dy) if out is None else self._traits(out, "out").shape

    def default_input_shape(self, dy: Any) -> Shape:
        """Return that of the last `fprop`. A layer that can tell it from `dy` overrides this."""
        if self._last.input_shape is None:
            raise ValueError(
                f"{self._owner.name}: bprop needs the input's shape: give input_shape or out, or call fprop"
            )
        return self._last.input_shape

    def spec_of(self, array: Any, name: str) -> ArraySpec:
        """Return the shape and type of an argument, whichever library's array it is."""
        traits = self._traits(array, name)
        return ArraySpec(traits.shape, traits.dtype, name)

    def _traits(self, array: Any, name: str) -> Traits:
        try:
            return library_of[type(array)].view(array, name).traits
        except (ValueError, TypeError) as error:
            name_owner(error, self._owner.name)
            raise

    def _unwanted(self, wanted: Collection[str]) -> Unwanted:
        if not isinstance(wanted, tuple | list | set | frozenset):
            raise TypeError(Checker(self).complaint("wanted", wanted, "a tuple of the names of inputs"))
        with arguments_of(self._owner.name):
            return self._derivatives.unwanted(wanted)

    def _new_backward(self, input_shape: Shape | None, unwanted: Unwanted) -> Caller:
        derivatives = self._derivatives
        if derivatives.gradient is None:
            raise TypeError(f"{self._owner.name}: there is no bprop, since {type(self.op).__name__} has no gradient")
        leads = derivatives.outgoing[derivatives.gradient.results[0]] == derivatives.forward.inputs[0]
        backward = gradient_of(self.op, input_shape)
        return Caller(backward, self._owner, derivatives.gradient, unwanted, input_shape if leads else None)

    def _name_gradients(self, more: tuple[Any, ...], named: dict[str, Any]) -> None:
        names = list(self._derivatives.incoming)[1:]
        if len(more) > len(names) or not named.keys().isdisjoint(names[: len(more)]):
            raise TypeError(
                f"{self._owner.name}: bprop takes the gradients {', '.join(self._derivatives.incoming)}, once each, "
                f"but gets {1 + len(more)} by position. Give its other arguments by name"
            )
        named.update(zip(names, more, strict=False))

    def _recall(self, name: str, value: Any, named: dict[str, Any]) -> None:
        """Put a value of the last `fprop` in `named`. An optional input that is given there as None stays out."""
        assert self._derivatives.gradient
        if value is not None and name not in self._derivatives.gradient.scalars:
            value = as_left_on(self._last.stream, value, name)
        if name in self._derivatives.gradient.optional:
            named.setdefault(name, value)
        elif value is not None:
            named[name] = value
        else:
            raise ValueError(f"{self._owner.name}: bprop needs {name}: give {name}=, or call fprop first")


class _LastCall:
    """It is apart from the layer, where setting an attribute goes through a check that takes time."""

    def __init__(self) -> None:
        self.input_shape: Shape | None = None
        self.values: tuple[Any, ...] = ()  # those that the layer keeps, in their order
        self.stream: Stream | None = None
