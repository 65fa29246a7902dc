"""What the layers share that pick elements of their input, and send the gradient back along the indices."""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.core.errors import arguments_of
from pycudaops.extend import (
    ArraySpec,
    Buffer,
    Checker,
    Layer,
    Op,
    Planner,
    bits_type,
    ceil_div,
    divisor,
    needs_wide_index,
    to_host,
)
from pycudaops.layers.index_check import CheckIndices

_Selecting = TypeVar("_Selecting", bound=Op)


def require_routable(dy: ArraySpec, indices: ArraySpec, shape: Shape, dx: ArraySpec) -> None:
    """Check the inputs of a gradient, for which `dy` must have `shape`."""
    dy.require_float()
    indices.require_type(np.int32, np.int64)
    dy.require_shape(shape, origin=dx)
    indices.require_shape(dy.shape, origin=dy)


def plan_gather(p: Planner, x: Buffer, indices: Buffer, picked: Buffer) -> None:
    """Pick along the middle axis. `x` is (outer, width, inner), and the others are (outer, picks, inner)."""
    (_, picks, inner), is_wide = indices.shape, needs_wide_index(x.size, picked.size)
    p.launch(
        p.source("argsort/gather.cu", RAW=bits_type(x.dtype), GIVEN_INDEX=indices.dtype, WIDE_INDEX=is_wide),
        "gather",
        grid=ceil_div(picked.size, 256),
        block=256,
        x=x,
        indices=indices,
        picked=picked,
        count=picked.size,
        width=x.shape[1],
        picks=divisor(picks),
        inner=divisor(inner),
    )


class Selection(Layer[_Selecting], ABC):
    @abstractmethod
    def _index_rule(self, dy: ArraySpec, indices: ArraySpec, input_shape: Shape) -> tuple[CheckIndices, str]:
        """Check the arguments of `bprop`. Return the check of its indices, and what that asks for in words."""

    def bprop(
        self,
        dy: Any,
        *,
        indices: Any = None,
        check: bool = True,
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        input_shape: Shape | None = None,
    ) -> Any:
        """Return `out = alpha * dx + beta * out`, where `dx` holds `dy` at the indices, and 0 elsewhere.

        `indices` are int32 or int64, and are by default those of the last `fprop`. Given ones are checked, which
        waits for the device; with `check=False` one that is out of range is skipped instead. The input's shape comes
        from `input_shape`, else `out`, else the last `fprop`; a full sort takes it from `dy` instead of the last.
        """
        check = check if type(check) is bool else Checker(self).flag("check", check)
        if indices is None:
            return super().bprop(dy, out=out, alpha=alpha, beta=beta, input_shape=input_shape)
        if check:
            self._refuse_bad_indices(dy, indices, self.find_input_shape(dy, out, input_shape))
        return super().bprop(dy, indices=indices, out=out, alpha=alpha, beta=beta, input_shape=input_shape)

    def _refuse_bad_indices(self, dy: Any, indices: Any, input_shape: Shape) -> None:
        with arguments_of(type(self).__name__):
            check, rule = self._index_rule(self.spec_of(dy, "dy"), self.spec_of(indices, "indices"), input_shape)
            if (position := to_host(check(indices)).max(initial=-1)) >= 0:
                raise ValueError(f"indices holds {to_host(indices).flat[position]}, but each must be {rule}")
