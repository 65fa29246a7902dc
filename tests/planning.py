"""Plans for arrays of any size, with no memory behind them and nothing compiled."""

from dataclasses import dataclass, field

import numpy as np

from pycudaops.extend import ArraySpec, Buffer
from pycudaops.extend.derivatives import gradient_of
from pycudaops.extend.interface import infer_results, interface_of
from pycudaops.extend.planner import build_plan
from pycudaops.testing.checks.compare import generator_for
from pycudaops.testing.emulator import LIMITS, Emulator


def plan_of(op, *inputs):
    """`inputs` are (shape, dtype), or None."""
    specs = [given and ArraySpec(*given) for given in inputs]
    specs += (inferred := infer_results(op, specs))[: len(interface_of(type(op)).outs)]
    return build_plan(op, [spec and Buffer(spec, slot) for slot, spec in enumerate(specs)], inferred, False, LIMITS)


def both_plans(layer, shapes, dtype):
    """Return the plans of both passes, given each input's shape. Any gradient that comes in is the first result's."""
    inputs, forward = [(shape, dtype) for shape in shapes], interface_of(type(layer.op))
    results = [(each.shape, each.dtype) for each in infer_results(layer.op, [ArraySpec(*each) for each in inputs])]
    kept = dict(zip(forward.inputs + forward.results, inputs + results, strict=True))
    gradient = gradient_of(layer.op, shapes[0])
    taken = [kept.get(name, results[0]) for name in interface_of(type(gradient)).inputs]
    return plan_of(layer.op, *inputs), plan_of(gradient, *taken)


@dataclass(frozen=True)
class Recorder(Emulator):
    plans: list = field(default_factory=list, compare=False)
    name: object = field(default_factory=object)  # Layers keep what they bound for an equal device.

    def bind(self, plan, pool, loaded):
        self.plans.append(plan)

    def read(self, address, shape, dtype):
        return np.full(shape, -1, dtype)  # No index is a stray.


def plans_for(cases, limits=LIMITS):
    recorder = Recorder(limits=limits)
    for case in cases:
        case.results([None if data is None else recorder.upload(data) for data in case.inputs(generator_for(case))])
    return recorder.plans
