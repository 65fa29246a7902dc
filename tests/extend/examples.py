"""Layers as users write them. `Gate` is not linear, and has two inputs and a scalar."""

from dataclasses import dataclass

import numpy as np

from pycudaops.extend import Layer, Op, Pipeline, ceil_div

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


@dataclass(frozen=True)
class Combine(Op):
    """`a * x + b * other`."""

    def infer(self, x, other=None):
        x.require_type(np.float64)
        return x

    def reference(self, x, other, *, a=1.0, b=1.0):
        return a * x if other is None else a * x + b * other

    def plan(self, p, x, other, out):
        launch(p, "combine", x.size, x=x, other=other, out=out, blend=p.blend, a=p.scalar("a"), b=p.scalar("b"))


@dataclass(frozen=True)
class MultiplesBackward(Pipeline):
    def stages(self, run, ddouble, dtriple):
        return run(Combine(), ddouble, dtriple, a=2.0, b=3.0)


@dataclass(frozen=True)
class MultiplesForward(Pipeline):
    results = ("double", "triple")
    gradient = MultiplesBackward
    linear = True
    batch_axis = 0

    def stages(self, run, x):
        return run(Combine(), x, a=2.0), run(Combine(), x, a=3.0)


class Multiples(Layer[MultiplesForward]):
    def __init__(self):
        super().__init__(MultiplesForward())


@dataclass(frozen=True)
class AffineBackward(Pipeline):
    results = ("dx", "dbias")

    def stages(self, run, dy, bias):  # `bias` has no default here, and may be None all the same.
        return run(Combine(), dy, a=2.0), None if bias is None else dy


@dataclass(frozen=True)
class AffineForward(Op):
    gradient = AffineBackward

    def infer(self, x, bias=None):
        return x

    def reference(self, x, bias):
        return Combine().reference(x, bias, a=2.0)

    def plan(self, p, x, bias, out):
        p.call(Combine(), x, bias, out, blend=True, a=2.0)


class Affine(Layer[AffineForward]):
    def __init__(self):
        super().__init__(AffineForward())


@dataclass(frozen=True)
class OnlyDouble(Pipeline):
    def stages(self, run, dy):
        return run(Combine(), dy, a=2.0)


@dataclass(frozen=True)
class Uncovered(Pipeline):
    results = ("double", "triple")
    gradient = OnlyDouble
    linear = True

    def stages(self, run, x):
        return run(Combine(), x, a=2.0), run(Combine(), x, a=3.0)


@dataclass(frozen=True)
class Declared(Uncovered):
    constant_results = ("triple",)
