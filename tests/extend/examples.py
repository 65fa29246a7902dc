"""A layer that is not linear, with two inputs and a scalar."""

from dataclasses import dataclass

import numpy as np

from pycudaops.extend import Layer, Op, ceil_div

MACROS = {"NEGATE": False, "SCALE": 1, "BLEND": False}


def launch(p, kernel, count, **arguments):
    code = p.source("examples.cu", **MACROS | {"BLEND": p.blends})
    p.launch(code, kernel, grid=ceil_div(count, 64), block=64, count=count, **arguments)


@dataclass(frozen=True)
class GateBackward(Op):
    results = ("dx", "dg")

    def infer(self, dy, x, g, out):
        return x, g

    def reference(self, dy, x, g, out, *, sharpness):
        inner = dy * (1 - out**2) * sharpness
        return inner * g, inner * x

    def plan(self, p, dy, x, g, y, dx, dg):
        launch(p, "gate_backward", x.size, dy=dy, x=x, g=g, y=y, dx=dx, dg=dg, sharpness=p.scalar("sharpness"))


@dataclass(frozen=True)
class GateForward(Op):
    gradient = GateBackward

    def infer(self, x, g):
        x.require_type(np.float64)
        g.require_type(np.float64)
        g.require_shape(x.shape, origin=x)
        return x

    def reference(self, x, g, *, sharpness=1.0):
        return np.tanh(sharpness * x * g)

    def plan(self, p, x, g, y):
        launch(p, "gate", x.size, x=x, g=g, y=y, blend=p.blend, sharpness=p.scalar("sharpness"))


class Gate(Layer[GateForward]):
    def __init__(self, label=("a", 1)):
        self.label = label
        super().__init__(GateForward())
