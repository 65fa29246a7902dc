"""The cases and benchmarks of the enlargement behind `interpolate`."""

from collections.abc import Callable, Iterator
from typing import Any

from pycudaops.core.elements import Shape
from pycudaops.extend import Benchmark, Case, Declaration, random_array
from pycudaops.layers.image import with_sides
from pycudaops.layers.resize import Enlarge, Side, SumCopies
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.images import in_layout
from pycudaops.testing.timing.peers import in_nchw


def passes(
    nchw: Shape,
    factors: tuple[float, float],
    dtype: str = "float32",
    layout: str = "NCHW",
    offsets: tuple[int, int] = (0, 0),
    centred: bool = False,
    precision: str = "float32",
) -> list[Case]:
    """Return the forward pass, and for a floating type the backward one."""
    down, across = (Side(int(n * f), 1 / f, centred, precision) for n, f in zip(nchw[2:], factors, strict=True))
    small = in_layout(layout, nchw)

    def case(op: Any, shape: Shape, exact: bool) -> Case:
        description = f"{dtype}{list(shape)}"
        return Case(op, "__call__", description, lambda rng: [random_array(rng, shape, dtype)], {}, offsets, exact)

    forward = case(Enlarge(down, across, layout), small, exact=True)
    backward = case(SumCopies(down, across, layout, small), with_sides(small, layout, down.big, across.big), False)
    return [forward, backward] if "float" in dtype else [forward]


def cases() -> Iterator[Case]:
    yield from passes((2, 3, 37, 41), (1.5, 1.7))
    yield from passes((3, 5, 9, 101), (2.6, 1.01), "float16", centred=True)
    yield from passes((2, 16, 11, 7), (1.0, 3.3), "bfloat16", "NHWC")
    yield from passes((1, 7, 5, 6), (11.5, 9.9), "float64", "NHWC", offsets=(1, 1), precision="float64")
    yield from passes((2, 3, 21, 33), (1.3, 2.25), "uint8", "NHWC", centred=True)
    yield from passes((5, 1, 3, 2), (1.4, 1.6), "uint8")
    yield from passes((2, 3, 8, 8), (2.0, 2.0))
    yield from passes((1, 3, 21, 32), (1.5, 1.5), "uint8", "NHWC")
    # These are large enough for a thread of the gradient to take several images.
    yield passes((2, 4, 350, 379), (1.1, 1.2), "float16")[1]
    yield passes((1, 3, 601, 583), (1.3, 1.0), "bfloat16")[1]


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    down, across = (dice.choice((1, 2, 3, dice.uniform(1, 2), dice.uniform(1, 12))) for _ in "yx")
    nchw, dtype = dice.shape(10, 40, 100, 900, elements=30_000), dice.choice((dice.dtype(), dice.dtype(), "uint8"))
    return dice.choice(passes(nchw, (down, across), dtype, dice.layout(), (dice.offset(), dice.offset()), dice.flag()))


BENCHMARKS = [((32, 256, 75, 75), 1.5, ("float32", "float16")), ((64, 3, 720, 1280), 1.5, ("uint8",))]


def benchmarks_for(nchw: Shape, factor: float, dtype: str, layout: str) -> Iterator[Benchmark]:
    def forward(torch: Any, x: Any) -> Callable[[], Any]:
        return lambda: torch.nn.functional.interpolate(x, scale_factor=factor)

    label, factors = f"{'x'.join(map(str, nchw))} by {factor} {dtype} {layout}", (factor, factor)
    one_sample = passes((1, *nchw[1:]), factors, dtype, layout)[0]
    yield Benchmark(f"{label} fprop", one_sample, nchw[0], {"eager": in_nchw(layout, forward)})
    for backward in passes(nchw, factors, dtype, layout)[1:]:  # It holds the batch's shape, so it cannot be repeated.
        yield Benchmark(f"{label} bprop", backward)


def benchmarks() -> Iterator[Benchmark]:
    for nchw, factor, types in BENCHMARKS:
        for dtype in types:
            for layout in ("NCHW", "NHWC"):
                yield from benchmarks_for(nchw, factor, dtype, layout)


DECLARATION = Declaration(Enlarge, cases, random_case=random_case, benchmarks=benchmarks)
