"""`Definition`: what an `Op` states. Plans, gradients and bindings are derived from it."""

from collections.abc import Callable
from typing import Any, ClassVar


class Definition:
    """A subclass is a frozen dataclass with three methods, each of which takes the inputs in the same order.

    - `infer(*inputs)` checks their `ArraySpec`s and returns the result's, or a tuple of those. Its parameters name the
      inputs, and one whose default is None is optional. Under PyTorch's compiler, sizes may be symbolic.
    - `reference(*inputs)` computes the results in NumPy. They are rounded to their types afterwards. Its keyword-only
      parameters are the scalars that each call gives.
    - `plan(p, *inputs, *results)` tells a `Planner` what to launch. It runs once for each new set of shapes and types.
    """

    infer: Callable[..., Any]
    reference: Callable[..., Any]
    plan: Callable[..., None]

    results: ClassVar[tuple[str, ...]] = ("out",)
    """Their names. One that has an input's name is that input, updated in place, and `plan` gets it only once."""

    in_place: ClassVar[str | None] = None
    """The input that a caller may also give as `out`, since each element is read before it is written."""

    gradient: ClassVar["type[Definition] | None"] = None
    """The operator that takes the first result's gradient to those of the leading inputs.

    Its other inputs and its scalars are this operator's inputs, results and scalars, by name. Its fields are filled
    from this operator's, and one called `input_shape` with the shape of the first input.
    """

    linear: ClassVar[bool] = False
    """Whether the first result is linear in the first input. PyTorch then has derivatives of every order."""

    def _is_batch(self, shape: tuple[int, ...]) -> bool:
        """Whether each index of the first axis, in the only input and in every result, is a problem of its own."""
        return False
