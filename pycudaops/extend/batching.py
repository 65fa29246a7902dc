"""Runs an op on a batch of problems, for a framework's `vmap`: in one call if the op names its batch axis.

`xp` is the framework's module of array functions. Only those that NumPy, PyTorch and JAX all have are used.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pycudaops.core.elements import Shape
from pycudaops.extend.definition import BatchAxis, Definition

BatchedCall = Callable[[Sequence[Any], Shape], Sequence[Any]]
"""Takes the arrays of a pass, and the shape that the forward pass's first input then has. It gives the results."""


def batch_axis_of(op: Definition) -> BatchAxis:
    axis: BatchAxis = getattr(op, "batch_axis", None)
    if axis not in (None, "leading", "trailing") and type(axis) is not int:
        raise TypeError(f"{type(op).__name__}.batch_axis is {axis!r}, but must be an integer, 'leading' or 'trailing'")
    return axis


class Batch:
    """`size` problems, each of which has a first input of `input_shape` in its forward pass."""

    def __init__(self, xp: Any, size: int, input_shape: Shape) -> None:
        self._xp, self._size, self.input_shape = xp, size, tuple(input_shape)

    def run(
        self,
        call: BatchedCall,
        op: Definition,
        arrays: Sequence[tuple[str, Any, int | None]],
        gradients: Sequence[str] = (),
    ) -> list[Any]:
        """Return the results of any pass of the forward `op`, each with the batch as its first axis.

        Each of `arrays` is its name, its value and the axis that the batch lies along. That is None if all problems
        share the array. A backward pass names the forward inputs whose `gradients` it computes.
        """
        axis, unbatched = batch_axis_of(op), op.unbatched_inputs
        # One call has one value for each unbatched input, and it sums that input's gradient over all its samples.
        varies = any(name in unbatched and along is not None for name, _, along in arrays)
        if axis is None or varies or any(name in unbatched for name in gradients):
            return self.one_by_one(call, [self._batch_first(array, along) for _, array, along in arrays])
        joined = [
            array if array is None or name in unbatched else self._join(self._batch_first(array, along), axis)
            for name, array, along in arrays
        ]
        results = call(joined, self._joined_shape(self.input_shape, axis))
        return [None if result is None else self._split(result, axis) for result in results]

    def _batch_first(self, array: Any, along: int | None) -> Any:
        if array is None:
            return None
        if along is None:
            return self._xp.broadcast_to(array, (self._size, *array.shape))
        return self._xp.moveaxis(array, along, 0)

    def one_by_one(self, call: BatchedCall, arrays: Sequence[Any]) -> list[Any]:
        each = [
            call([None if array is None else array[i] for array in arrays], self.input_shape) for i in range(self._size)
        ]
        return [None if results[0] is None else self._xp.stack(results) for results in zip(*each, strict=True)]

    def _joined_shape(self, sample: Shape, axis: int | str) -> Shape:
        if isinstance(axis, str):
            return (self._size, *sample) if axis == "leading" else (*sample, self._size)
        axis %= len(sample)
        return *sample[:axis], self._size * sample[axis], *sample[axis + 1 :]

    def _join(self, array: Any, axis: int | str) -> Any:
        """Put the batch, which is the first axis of `array`, where the op takes its samples."""
        if isinstance(axis, str):
            return array if axis == "leading" else self._xp.moveaxis(array, 0, -1)
        sample = tuple(array.shape[1:])
        return self._xp.reshape(self._xp.moveaxis(array, 0, axis % len(sample)), self._joined_shape(sample, axis))

    def _split(self, result: Any, axis: int | str) -> Any:
        """Undo `_join`."""
        if isinstance(axis, str):
            return result if axis == "leading" else self._xp.moveaxis(result, -1, 0)
        shape, samples = tuple(result.shape), self.input_shape[axis]
        axis %= len(shape)
        apart = self._xp.reshape(result, (*shape[:axis], self._size, samples, *shape[axis + 1 :]))
        return self._xp.moveaxis(apart, axis, 0)
