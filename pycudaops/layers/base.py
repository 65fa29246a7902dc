"""What all layers share: fixed hyperparameters, and `out = alpha * result + beta * out` on the host or a device."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, Array, DType, Shape, is_float, sum_type
from pycudaops.core.plan import VECTOR_BYTES, Limits, Plan
from pycudaops.layers.arguments import Checker
from pycudaops.runtime.arrays import View, overlap, view


class Operands(NamedTuple):
    """All that a plan may depend on, beside hyperparameters. The tuples describe the inputs, then the result.

    A plan's slots are those arrays' addresses in the same order, then alpha and beta, then its scratch buffers.
    """

    shapes: tuple[Shape, ...]
    alignments: tuple[int, ...]  # in bytes, up to VECTOR_BYTES
    dtype: DType
    blend: bool  # whether alpha or beta has any effect
    limits: Limits


class Layer:
    """A subclass keeps each constructor argument in an attribute of the same name, and never changes it."""

    def __init__(self) -> None:
        self._name = type(self).__name__
        self._check = Checker(self._name)

    @classmethod
    def _own_class(cls) -> Any:
        """Return the class that defines the hyperparameters. A user's subclass may take other arguments."""
        return next(base for base in cls.__mro__ if base.__module__.startswith("pycudaops."))

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(self._own_class()).parameters}

    def __setstate__(self, hyperparameters: dict[str, Any]) -> None:
        self._own_class().__init__(self, **hyperparameters)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{name}={value!r}' for name, value in self.__getstate__().items())})"

    def __setattr__(self, name: str, value: object) -> None:
        if name[0] != "_" and name in self.__dict__ and name in self.__getstate__():
            raise AttributeError(f"{self._name}: {name} cannot be changed. Make a new layer")
        object.__setattr__(self, name, value)

    def _require_float(self, name: str, array: View) -> None:
        if not is_float(array.dtype):
            raise TypeError(f"{self._name}: {name} has type {array.dtype}, but must be one of {', '.join(FLOAT_TYPES)}")

    def _scalars(self, alpha: Any, beta: Any, out: Any) -> tuple[float, float]:
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = self._check.real("alpha", alpha), self._check.real("beta", beta)
        if beta != 0 and out is None:
            raise ValueError(self._check.complaint("beta", beta, "0 when there is no `out` to add to"))
        return alpha, beta

    def _view_out(self, out: Any, inputs: dict[str, View], shape: Shape, dtype: DType) -> View:
        target = view(out, self._name, "out")
        if target.dtype != dtype:
            raise TypeError(f"{self._name}: out has type {target.dtype}, but must be {dtype}")
        if target.shape != shape:
            raise ValueError(f"{self._name}: out has shape {target.shape}, but must be {shape}")
        for name, source in inputs.items():
            if (source.library is None) != (target.library is None):
                host, device = (name, "out") if source.library is None else ("out", name)
                raise TypeError(
                    f"{self._name}: {host} is on the host and {device} is on a device, but they must be on the "
                    "same side. Copy one with gpuarray.to_gpu() or .get()"
                )
            if overlap(source, target):
                raise ValueError(f"{self._name}: out overlaps {name}, but must be separate memory")
        if target.library is None and not target.array.flags.writeable:
            raise ValueError(f"{self._name}: out is read-only, but must be writable")
        return target

    def _compute(
        self,
        inputs: dict[str, View],
        shape: Shape,
        out: Any,
        alpha: float,
        beta: float,
        definition: Callable[..., Array],
        planner: Callable[[Operands], Plan],
    ) -> Any:
        """Produce one result of `shape`, with the type and kind of the first input.

        `definition` maps NumPy inputs to a new array, not yet rounded. `planner` must cache its plans.
        """
        views = list(inputs.values())
        dtype, library, stream = views[0].dtype, views[0].library, views[0].stream
        target = None if out is None else self._view_out(out, inputs, shape, dtype)
        blend = alpha != 1 or beta != 0

        if library is None:
            host = np.empty(shape, dtype) if target is None else target.array
            if host.size:
                with np.errstate(all="ignore"):  # Infinities and NaN are data, as they are on the device.
                    result = definition(*(np.asarray(source.array) for source in views))
                    if blend:
                        result = alpha * result.astype(sum_type(dtype))
                    if beta != 0:
                        result += beta * host.astype(sum_type(dtype))
                    host[...] = result
            return host if out is None else out

        if target is None:
            runner = library.runner(views, self._name)
            out = library.empty(runner, shape, dtype)
            views.append(library.view(out, self._name, "out"))
        else:
            views.append(target)
            runner = library.runner(views, self._name)
        if views[-1].nbytes:
            shapes, addresses, alignments = [], [], []
            for array in views:
                shapes.append(array.shape)
                addresses.append(array.address)
                bits = array.address | VECTOR_BYTES
                alignments.append(bits & -bits)
            plan = planner(Operands(tuple(shapes), tuple(alignments), dtype, blend, runner.limits))
            runner.run(plan, (*addresses, alpha, beta), stream)
        return out
