"""Times the layers on shapes between the benchmark's rows, to find where they are slow.

usage: sweep.py

A cell is fprop and then bprop: shares of the floor in percent, but for a sort the picoseconds an element.
Results are checked before they are timed.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean
from typing import Any

from pycudaops import Argsort, GaussianPool, KernelRegistry, NearestUpsample
from pycudaops.extend import Benchmark, Stopwatch
from pycudaops.testing.cases.images import image_benchmarks
from pycudaops.testing.checks.attempts import run_case
from pycudaops.testing.checks.compare import generator_for
from pycudaops.testing.declarations import argsort, gaussian_pool
from pycudaops.testing.timing.benchmark import time_row

DTYPES = ("float32", "float16")
ELEMENTS = 80_000_000  # on the big side
IMAGES = [
    ("NCHW", 64, 112),
    ("NCHW", 64, 113),
    ("NCHW", 1024, 14),
    ("NCHW", 3, 1000),
    ("NHWC", 96, 80),
    ("NHWC", 63, 56),
    ("NHWC", 3, 224),
]
WINDOWS = [(2, 2), (3, 1), (3, 2), (5, 1), (7, 2), (6, 3), (9, 1), (9, 4)]
SORTS = [(width, None) for width in (200, 256, 3000, 4096, 32768, 50257, 2**20)] + [(32768, 64), (50257, 50)]


def rows_for(layer: Any, count: int, channels: int, side: int, dtype: str) -> list[Benchmark]:
    return list(image_benchmarks(layer, "", (count, channels, side, side), dtype, lambda _: {}))


def shape_cells() -> Iterator[tuple[str, str, list[Benchmark]]]:
    for layout, channels, side in IMAGES:
        count = ELEMENTS // (channels * side * side) // 8 * 8
        for dtype in DTYPES:
            line = f"{layout} {channels} x {side} x {side}, {dtype}"
            for window, stride in WINDOWS:
                pool = GaussianPool(window, stride, (window - 1) // 2, layout=layout)
                yield line, f"{window}/{stride}", rows_for(pool, count, channels, side, dtype)
            for scale in (2, 3):
                upsample = NearestUpsample(scale, layout=layout)
                yield line, f"up {scale}", rows_for(upsample, count // 4, channels, side, dtype)


def padding_cells() -> Iterator[tuple[str, str, list[Benchmark]]]:
    for mode in ("zeros", "reflect", "replicate"):
        for (count, channels, side, _), window, stride in gaussian_pool.BENCHMARKS:
            for layout in ("NCHW", "NHWC", "CHWN"):
                pool = GaussianPool(window, stride, window // 2, padding_mode=mode, layout=layout)
                for dtype in DTYPES:
                    yield mode, "", rows_for(pool, count, channels, side, dtype)


def sort_cells() -> Iterator[tuple[str, str, list[Benchmark]]]:
    for width, k in SORTS:
        for data in ("random", "equal", "sorted", "narrow"):
            forward, backward = argsort.benchmarks_for(2**26 // width, width, k, data)
            yield f"{width}{f', top {k}' if k else ''}", data, [forward, backward] if data == "random" else [forward]


def print_table(corner: str, cells: list[tuple[str, str, str]]) -> None:
    columns = list(dict.fromkeys(column for _, column, _ in cells))
    print(f"\n| {corner} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for line in dict.fromkeys(line for line, _, _ in cells):
        print(f"| {line} | {' | '.join(text for name, _, text in cells if name == line)} |", flush=True)


def main() -> None:
    shapes, paddings, sorts = list(shape_cells()), list(padding_cells()), list(sort_cells())
    cases = [row.case for _, _, rows in shapes + paddings + sorts for row in rows]
    with ThreadPoolExecutor() as pool:  # Checking the rows side by side also compiles their kernels side by side.
        list(pool.map(partial(run_case, emulate=False), cases))

    with KernelRegistry():
        stopwatch = Stopwatch()
        copy_rate = stopwatch.copy_rate()

        def share(row: Benchmark) -> float:
            return 100 * time_row(row, stopwatch, copy_rate).share

        def figure(row: Benchmark) -> str:
            if row.case.method == "bprop" or not isinstance(row.case.layer, Argsort):
                return f"{share(row):.0f}"
            (period,) = row.case.inputs(generator_for(row.case))
            return f"{time_row(row, stopwatch, copy_rate).ms * 1e9 / (period.size * row.repeats):.1f} ps"

        for corner, cells in (("width", sorts), ("images", shapes)):
            print_table(corner, [(line, column, ", ".join(map(figure, rows))) for line, column, rows in cells])
        summary = []
        for mode in dict.fromkeys(mode for mode, _, _ in paddings):
            shares = [share(row) for name, _, rows in paddings if name == mode for row in rows]
            summary += [(mode, "mean", f"{geometric_mean(shares):.0f}"), (mode, "lowest", f"{min(shares):.0f}")]
        print_table("padding of half the window", summary)


if __name__ == "__main__":
    main()
