"""A stand-in for neon's `Layer`, with a CPU backend: the part that the adapter relies on."""

import inspect
from math import prod
from types import SimpleNamespace

import numpy as np


class Backend:
    bsz = 4

    def iobuf(self, shape):
        return SimpleNamespace(_tensor=np.zeros((prod(shape), self.bsz), np.float32))


class Layer:
    be = Backend()

    def __init__(self, name=None):
        self.name, self.owns_delta = name or type(self).__name__, False
        self.inputs = self.outputs = self.deltas = None

    def configure(self, in_obj):
        self.prev_layer = in_obj if isinstance(in_obj, Layer) else None
        self.in_shape = in_obj.out_shape if self.prev_layer else in_obj

    def allocate(self):
        self.outputs = self.be.iobuf(self.out_shape)
        self.deltas = self.be.iobuf(self.in_shape) if self.owns_delta and self.prev_layer else None

    def get_description(self):
        config = {name: vars(self)[name] for name in inspect.getfullargspec(self.__init__).args[1:]}
        return {"type": f"{type(self).__module__}.{type(self).__name__}", "config": config}
