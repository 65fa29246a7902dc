"""Times `Argsort` beside PyTorch and beside the fastest of CUB's sorts, which come with nvcc. It needs PyTorch."""

import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import click
import torch
from torch import Tensor

from pycudaops import Argsort
from pycudaops.extend import Stopwatch
from pycudaops.runtime.compile import toolkit
from pycudaops.testing.declarations.argsort import BENCHMARKS

METHODS = "block_radix_sort", "segmented_sort", "segmented_radix_sort", "radix_sort_of_each_row", "unsorted_top_k"
ROWS = [*BENCHMARKS, (1, 2**26, None), (1, 2**26, 64), (1, 2**26, 2**26 // 100)]
NOT_SUPPORTED = 801  # cudaErrorNotSupported


class Problem(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("keys", "positions", "starts", "values", "indices")),
        *((name, c_int) for name in ("rows", "width", "k")),
    )


def build(library: Path, architecture: int, headers: Path | None) -> None:
    options = [
        "-std=c++17",
        f"-arch=sm_{architecture}",
        "-shared",
        "-Xcompiler=-fPIC",
        *[f"-I{headers}"] * bool(headers),
    ]
    subprocess.run([toolkit.every_nvcc()[0], *options, Path(__file__).with_suffix(".cu"), "-o", library], check=True)


def cub_times(cub: ctypes.CDLL, stopwatch: Stopwatch, x: Tensor, expected: Tensor) -> Iterator[tuple[float, str]]:
    """Yield the time and the name of each method that can do this. For a top k, all but one sort the whole rows."""
    (rows, width), k = x.shape, expected.shape[1]
    positions = torch.arange(width, dtype=torch.int32, device=x.device).repeat(rows)
    starts = torch.arange(rows + 1, dtype=torch.int32, device=x.device) * width
    values, indices = torch.empty_like(x), torch.empty_like(positions)
    problem = byref(Problem(*(each.data_ptr() for each in (x, positions, starts, values, indices)), rows, width, k))
    for name in METHODS:
        if cub[name](None, byref(size := c_size_t()), problem) == NOT_SUPPORTED:
            continue
        scratch = torch.empty(size.value + 1, dtype=torch.uint8, device=x.device)
        call = partial(cub[name], c_void_p(scratch.data_ptr()), byref(size), problem)
        values.zero_()
        if call() or not torch.equal(values[:, :k].sort()[0] if "unsorted" in name else values[:, :k], expected):
            raise click.ClickException(f"CUB's {name} failed on {rows} x {width}")
        yield stopwatch.milliseconds(call, repeats=7), name


def report(cub: ctypes.CDLL) -> None:
    stopwatch, speed_ups = Stopwatch(), []
    print("| rows x width, float32 | ours | PyTorch | CUB | its fastest method |\n|---|---|---|---|---|")
    for rows, width, k in ROWS:
        x, layer = torch.randn(rows, width, device="cuda"), Argsort(k)
        ours = stopwatch.milliseconds(partial(layer.fprop, x, out=(out := layer.fprop(x)), inference=True))
        pytorch = stopwatch.milliseconds(partial(x.topk, k, largest=False) if k else partial(x.sort, stable=True))
        best, method = min(cub_times(cub, stopwatch, x, expected=out[0]))
        speed_ups.append((pytorch / ours, best / ours))
        print(f"| {rows} x {width}{f', top {k}' if k else ''} | {ours:.2f} | {pytorch:.2f} | {best:.2f} | {method} |")
    means = map(geometric_mean, zip(*speed_ups, strict=True))
    print("The mean speed-up is {:.1f} over PyTorch, and {:.1f} over CUB.".format(*means))


@click.command(help=__doc__)
@click.option("--headers", type=click.Path(exists=True, path_type=Path), help="A newer CCCL's folder, for its top-k.")
def main(headers: Path | None) -> None:
    major, minor = torch.cuda.get_device_capability()
    with tempfile.TemporaryDirectory() as folder:
        build(library := Path(folder, "cub.so"), 10 * major + minor, headers)
        report(ctypes.CDLL(str(library)))


if __name__ == "__main__":
    main()
