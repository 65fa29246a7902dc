"""Times the image layers on shapes between the benchmark's rows, to find where they are slow.

usage: sweep.py

Each cell is the share of the floor in percent, for fprop and then bprop. Results are checked before they are timed.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean

from pycudaops import GaussianPool, KernelRegistry, NearestUpsample
from pycudaops.layers.image import ImageLayer
from pycudaops.runtime.stopwatch import Stopwatch
from pycudaops.testing.benchmark import time_row
from pycudaops.testing.cases import Row, image_rows
from pycudaops.testing.selftest import run_case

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
BENCHMARKS = [(64, 112, 128, 3, 2), (128, 56, 128, 5, 2), (64, 112, 64, 7, 1), (64, 224, 32, 9, 4)]


def rows_for(layer: ImageLayer, count: int, channels: int, side: int, dtype: str) -> list[Row]:
    return list(image_rows(layer, "", (count, channels, side, side), dtype, lambda _: {}))


def shape_cells() -> Iterator[tuple[str, str, list[Row]]]:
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


def padding_cells() -> Iterator[tuple[str, str, list[Row]]]:
    for mode in ("zeros", "reflect", "replicate"):
        for channels, side, count, window, stride in BENCHMARKS:
            for layout in ("NCHW", "NHWC", "CHWN"):
                pool = GaussianPool(window, stride, window // 2, padding_mode=mode, layout=layout)
                for dtype in DTYPES:
                    yield mode, "", rows_for(pool, count, channels, side, dtype)


def main() -> None:
    shapes, paddings = list(shape_cells()), list(padding_cells())
    with ThreadPoolExecutor() as pool:  # Checking the rows side by side also compiles their kernels side by side.
        list(
            pool.map(lambda row: run_case(row.case, emulate=False), (r for *_, rows in shapes + paddings for r in rows))
        )

    with KernelRegistry():
        stopwatch = Stopwatch()
        copy_rate = stopwatch.copy_rate()
        share: Callable[[Row], float] = lambda row: 100 * time_row(row, stopwatch, copy_rate).share  # noqa: E731

        columns = list(dict.fromkeys(column for _, column, _ in shapes))
        print("| images | " + " | ".join(columns) + " |\n|" + "---|" * (len(columns) + 1))
        for line in dict.fromkeys(line for line, _, _ in shapes):
            cells = (", ".join(f"{share(row):.0f}" for row in rows) for name, _, rows in shapes if name == line)
            print(f"| {line} | " + " | ".join(cells) + " |", flush=True)

        print("\n| padding of half the window | mean | lowest |\n|---|---|---|")
        for mode in dict.fromkeys(mode for mode, _, _ in paddings):
            shares = [share(row) for name, _, rows in paddings if name == mode for row in rows]
            print(f"| {mode} | {geometric_mean(shares):.0f} | {min(shares):.0f} |", flush=True)


if __name__ == "__main__":
    main()
