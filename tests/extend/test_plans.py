"""What a plan can say, and how a wrong one is refused."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

import pycudaops
from pycudaops import GaussianPool, NearestUpsample
from pycudaops.extend import ArraySpec, Op
from tests.extend.examples import MACROS, Gate
from tests.planning import plan_of

X = np.arange(10, dtype=np.float32)
LINE = {"unused": 0, "slope": 2, "offsets": (10, 20)}


@dataclass(frozen=True)
class Planned(Op):
    """Its plan is any function of (p, x, out)."""

    steps: object
    result: object = None

    def infer(self, x):
        return self.result or x

    def reference(self, x, *, slope=2.0, count=10):
        raise AssertionError("only the plan is tested")

    def plan(self, p, x, out):
        self.steps(p, x, out)


def line(p, x, out, /, *, kernel="line", file="examples.cu", macros=MACROS, without="", **changes):
    arguments = {"grid": 1, "block": 32, "in_": x, "out": out, "line": LINE, "count": x.size} | changes
    p.launch(p.source(file, **macros), kernel, **{name: value for name, value in arguments.items() if name != without})


def test_structs_go_by_field_and_a_macro_keeps_its_fraction(device):
    op = Planned(lambda *given: line(*given, macros=MACROS | {"SCALE": 1.5}))
    np.testing.assert_array_equal(device.download(op(device.upload(X))), 1.5 * (2 * X + [10, 20] * 5))


def test_any_scalar_can_be_given_with_each_call_and_plans_once(device):
    plans = []

    def steps(p, x, out):
        plans.append(line(p, x, out, line=LINE | {"slope": p.scalar("slope")}, count=p.scalar("count")))

    op, x = Planned(steps), device.upload(X)
    for slope, count in ((3.5, 10), (-1, 4)):
        out = op(x, out=device.upload(0 * X), slope=slope, count=count)
        np.testing.assert_array_equal(device.download(out), (slope * X + [10, 20] * 5) * (count > X))
    assert len(plans) == 1
    with pytest.raises(ValueError, match=r"Planned: .*'count': 2\.5.* does not fit"):
        op(x, count=2.5)
    with pytest.raises(TypeError, match="Planned: there is no argument slop"):
        op(x, slop=1)


def test_grids_and_blocks_have_three_axes(device):
    def steps(p, x, out):
        p.launch(p.source("examples.cu", **MACROS), "number_threads", grid=(2, 3, 4), block=(5, 4, 3), out=out)

    numbers = Planned(steps, ArraySpec((24 * 60,), np.int32))(device.upload(X))
    np.testing.assert_array_equal(device.download(numbers), np.arange(24 * 60))


def test_plans_nest_and_share_scratch(device):
    wide, up = GaussianPool(131, 2, 65), NearestUpsample()  # The first has scratch of its own.

    def steps(p, x, out):
        small = p.scratch(wide.op.infer(x).shape, x.dtype)
        for i in range(2):
            p.call(wide.op, x[i : i + 1], small[i : i + 1])
        p.call(up.op, small, out, blend=True)

    x = np.random.default_rng(0).random((2, 3, 10, 14), np.float32)
    out = Planned(steps)(device.upload(x), out=device.upload(x), alpha=2, beta=-1)
    np.testing.assert_allclose(device.download(out), 2 * up.fprop(wide.fprop(x)) - x, atol=1e-5)
    inner = plan_of(wide.op, (x[:1].shape, x.dtype)).scratch_bytes
    assert inner > 0
    assert plan_of(Planned(steps), (x.shape, x.dtype)).scratch_bytes == 1024 + inner


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": "lien"}, r"lien from .*examples\.cu: there is no such kernel.*'line'"),
        ({"file": "absent.cu"}, r"extend/absent\.cu', but must name a \.cu file that exists"),
        ({"macros": {"SCALE": 1, "BLEND": 0}}, r"examples\.cu needs the macro NEGATE"),
        ({"macros": {"NEGATE": 0, "BLEND": 0}}, r"(?s)examples\.cu.*SCALE"),
        ({"macros": {"NEGATE": 0, "SCALE": 1}}, r"(?s)examples\.cu.*needs the macro BLEND"),
        ({"macros": MACROS | {"SCALE": "1; evil"}}, "SCALE is '1; evil', but must be a number or a plain name"),
        ({"without": "count"}, "the kernel also needs count. It takes in, out, line, count"),
        ({"size": 3}, "the kernel has no size"),
        ({"count": 2.5}, "count is 2.5, but must be a 32-bit integer"),
        ({"count": 2**31}, "count is 2147483648, but must be an integer that fits in int32"),
        ({"out": 5}, "out is 5, but must be one of the plan's arrays"),
        ({"out": X}, "out is a NumPy array"),
        ({"line": {"slope": 1}}, "the struct line also needs unused, offsets"),
        ({"line": LINE | {"offsets": (1, 2, 3)}}, r"line\.offsets is \(1, 2, 3\), but must be a sequence of 2"),
        ({"grid": (1, 65536)}, "grid is .* within the card's limits"),
        ({"grid": 2.0}, "grid is 2.0, but must be one to three positive integers"),
        ({"block": (64, 32)}, "the limit is 1024 threads"),
        ({"block": 512}, "a block has 512 threads, but this kernel's limit is 256"),
        ({"shared_bytes": 2**20}, "shared_bytes is 1048576, but the card's limit is"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", str(value))[:30],
)
def test_a_wrong_plan_names_its_file_and_the_cause_and_launches_nothing(device, changes, message):
    def steps(p, x, out):
        line(p, x, out)
        line(p, x, out, **changes)

    out = device.upload(X)
    with pytest.raises(pycudaops.Error, match=message) as caught:
        Planned(steps)(device.upload(X), out=out)
    assert "tests/extend/" in str(caught.value)
    np.testing.assert_array_equal(device.download(out), X)


def test_an_array_must_have_its_pointers_type(device):
    with pytest.raises(pycudaops.Error, match=r"in is x \(float64\[10\]\), but must be an array of float32"):
        Planned(line)(device.upload(X.astype(np.float64)))


def test_a_plan_that_does_not_blend_is_blended_for_it(device):
    out = Planned(line)(device.upload(X), out=device.upload(X), alpha=2, beta=-1)
    np.testing.assert_array_equal(device.download(out), 2 * (2 * X + [10, 20] * 5) - X)


def test_a_nested_call_is_checked(device):
    with pytest.raises(pycudaops.Error, match=r"test_plans\.py, line \d+, calls Pool: x has shape \(10,\)"):
        Planned(lambda p, x, out: p.call(GaussianPool(2).op, x, out))(device.upload(X))


def test_a_gradient_takes_inputs_results_and_scalars_from_the_last_fprop(side):
    x, g, dy = np.random.default_rng(0).standard_normal((3, 70))
    layer, y = Gate(), np.tanh(0.5 * x * g)
    with pytest.raises(ValueError, match="Gate: bprop needs x"):
        layer.bprop(side.upload(dy))
    np.testing.assert_allclose(side.download(layer.fprop(side.upload(x), g=side.upload(g), sharpness=0.5)), y)
    dx, dg = map(side.download, layer.bprop(side.upload(dy)))
    np.testing.assert_allclose([dx, dg], 0.5 * dy * (1 - y**2) * [g, x])
    np.testing.assert_allclose(side.download(layer.bprop(side.upload(dy), sharpness=1)[0]), 2 * dx)


def test_an_op_that_breaks_the_contract_is_refused():
    class Mutable(Op):
        infer = reference = plan = lambda self, x: x

    @dataclass(frozen=True)
    class Disagreeing(Op):
        infer = plan = lambda self, x: x

        def reference(self, x):
            return x[:1]

    with pytest.raises(TypeError, match=r"Mutable must be an Op under @dataclass\(frozen=True\)"):
        Mutable()(X)
    with pytest.raises(ValueError, match=r"reference returned the shapes \[\(1,\)\], but infer gives \[\(10,\)\]"):
        Disagreeing()(X)
