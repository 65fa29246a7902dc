"""`as_neon_layer`: pooling and upsampling inside a neon `Model`."""

from typing import Any, Self

from pycudaops.core.errors import arguments_of
from pycudaops.core.extras import needs_extra
from pycudaops.core.hyperparameters import defining_class, hyperparameters_of
from pycudaops.extend import ArraySpec
from pycudaops.layers.gaussian_pool import GaussianPool
from pycudaops.layers.nearest_upsample import NearestUpsample
from pycudaops.runtime.arrays.neon import view_buffer

with needs_extra("neon", __name__, ". neon itself is on no package index: it is github.com/NervanaSystems/neon"):
    from neon.layers.layer import Layer

__all__ = ["as_neon_layer"]


class NeonLayer(Layer):  # type: ignore[misc]
    """Saved models name this class, and hold its arguments, which neon reads from attributes of the same names."""

    def __init__(self, layer: GaussianPool | NearestUpsample, name: str | None = None) -> None:
        if not isinstance(layer, GaussianPool | NearestUpsample):
            raise TypeError(f"as_neon_layer: layer is {layer!r}, but must be a GaussianPool or a NearestUpsample")
        super().__init__(name)
        self.layer = defining_class(type(layer))(**hyperparameters_of(layer) | {"layout": "CHWN"})
        self.owns_delta = True

    def __str__(self) -> str:
        return f"{self.layer!r} '{self.name}'"

    def configure(self, in_obj: Any) -> Self:
        super().configure(in_obj)
        shape = self.in_shape
        if not isinstance(shape, tuple | list) or len(shape) != 3:
            raise ValueError(f"{self}: the input has shape {shape}, but must be (C, H, W). Give the data an lshape")
        self._inputs_shape = (*map(int, shape), int(self.be.bsz))
        with arguments_of(type(self.layer).__name__):
            self._outputs_shape = self.layer.op.infer(ArraySpec(self._inputs_shape, "float32", "the input")).shape
        self.out_shape = self._outputs_shape[:3]
        return self

    def fprop(self, inputs: Any, inference: bool = False, beta: float = 0.0) -> Any:
        self.inputs, owner = inputs, type(self.layer).__name__
        x, y = (
            view_buffer(inputs, self._inputs_shape, owner, "inputs"),
            view_buffer(self.outputs, self._outputs_shape, owner, "outputs"),
        )
        self.layer.fprop(x, out=y, beta=beta, inference=True)
        return self.outputs

    def bprop(self, error: Any, alpha: float = 1.0, beta: float = 0.0) -> Any:
        if self.deltas is not None:  # A model's first layer has none.
            owner = type(self.layer).__name__
            dy, dx = (
                view_buffer(error, self._outputs_shape, owner, "error"),
                view_buffer(self.deltas, self._inputs_shape, owner, "deltas"),
            )
            self.layer.bprop(dy, out=dx, alpha=alpha, beta=beta)
        return self.deltas


def as_neon_layer(layer: GaussianPool | NearestUpsample) -> Any:
    """Return a neon layer with the hyperparameters of `layer`. neon's buffers are CHWN, so its `layout` is ignored."""
    return NeonLayer(layer)
