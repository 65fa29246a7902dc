"""`Definition`: all that an `Op` states. Plans, gradients, batching and each framework's binding follow from it."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Literal

BatchAxis = int | Literal["leading", "trailing"] | None


class Definition:
    """A subclass is a frozen dataclass with three methods, each of which takes the inputs in the same order.

    - `infer(*inputs)` checks their `ArraySpec`s and returns the result's, or a tuple of those. Its parameters name the
      inputs, and one whose default is None is optional. Under a framework's compiler, sizes may be symbolic. One of
      several results may be None, as is the gradient of an optional input that was left out.
    - `reference(*inputs)` computes the results in NumPy. They are rounded to their types afterwards. Its keyword-only
      parameters are the scalars that each call gives.
    - `plan(p, *inputs, *results)` tells a `Planner` what to launch. It runs once for each new set of shapes and types.
    """

    infer: Callable[..., Any]
    reference: Callable[..., Any]
    plan: Callable[..., None]

    results: ClassVar[tuple[str, ...]] = ("out",)
    """Their names. One that has an input's name is that input, updated in place, and `plan` gets it only once."""

    optional_results: ClassVar[tuple[str, ...]] = ()
    """The results for which `plan` gets None if the caller does not want them. For any other it gets scratch space."""

    in_place: ClassVar[str | None] = None
    """The input that a caller may also give as `out`, since each element is read before it is written."""

    gradient: ClassVar["type[Definition] | None"] = None
    """The op that takes the gradients of this op's results to those of its inputs.

    Its input `dNAME` is the gradient of the result NAME, and its result `dNAME` is that of the input NAME. Under other
    names, its first input is the first result's gradient, and its results are those of the leading inputs. Its further
    inputs and its scalars are this op's inputs, results and scalars, by name. Its fields are filled from this op's,
    and one called `input_shape` with the shape of the first input.
    """

    constant_results: ClassVar[tuple[str, ...]] = ()
    """The results that no gradient flows through, such as indices."""

    linear: ClassVar[bool] = False
    """Whether the results are linear in the first input. That gives forward mode, and derivatives of every order."""

    tangent: ClassVar["type[Definition] | None"] = None
    """What gives those for an op that is only piecewise linear, as one that picks maxima is.

    It is the op that takes a change in the first input to the change in the first result. So it is the transpose of
    `gradient`, and it has the same further inputs and scalars.
    """

    gradient_ignores: tuple[str, ...]
    """If it is set, the optional inputs of `gradient` that these fields make needless, and that are then not kept."""

    batch_axis: BatchAxis
    """If it is set, the axis along which every array holds samples that do not affect each other.

    A framework's `vmap` then makes one call for the whole batch. An op that takes any number of such axes before those
    that it works on says "leading", and one that takes them after those says "trailing".
    """

    unbatched_inputs: ClassVar[tuple[str, ...]] = ()
    """The inputs that lack the batch axis, because all samples share them, as they do a weight."""

    inputs_of_one_type: ClassVar[tuple[str, ...]] = ()
    """The inputs whose types must agree. Under a framework's mixed precision they may not, and all take the widest."""

    adapts_layout: ClassVar[bool] = False
    """Whether the layer has a hyperparameter `layout`, which may be "NCHW" or "NHWC" and holds for every array.

    Images that have the axes NCHW, but keep their channels last in memory, then run as NHWC with no copy.
    """

    @classmethod
    def _parameters(cls) -> tuple[list[inspect.Parameter], list[inspect.Parameter]]:
        """Return the parameters that name the inputs, and those that name the scalars."""
        _, *inputs = inspect.signature(cls.infer).parameters.values()
        reference = inspect.signature(cls.reference).parameters.values()
        return inputs, [parameter for parameter in reference if parameter.kind == parameter.KEYWORD_ONLY]
