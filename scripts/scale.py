"""Times the benchmark's rows at ten times their size, or the largest that fits, to see that time per element holds.

    python scripts/scale.py

Results are not checked here: tests/layers/test_large.py does that for large arrays.
"""

from collections.abc import Iterator
from dataclasses import replace

from pycudaops import Aggregate, ChannelMaxPool, KernelRegistry
from pycudaops.extend import Benchmark, Stopwatch
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.cases.volumes import ODD_LEVEL_0
from pycudaops.testing.checks.compare import generator_for
from pycudaops.testing.declarations import aggregate, all_declarations, backtrack, channel_max_pool, radial_mask


def volume_rows(factor: int) -> Iterator[Benchmark]:
    shape = (factor * ODD_LEVEL_0[0], *ODD_LEVEL_0[1:])
    yield from aggregate.benchmarks_for(Aggregate(1), shape, "float16")
    yield backtrack.benchmark_for(1, shape, "float16")
    yield from channel_max_pool.benchmarks_for(ChannelMaxPool(4), (1, shape[0] * shape[1], *shape[2:]), "float16")
    yield from radial_mask.benchmarks_for(shape, "float16")


def milliseconds(row: Benchmark, stopwatch: Stopwatch) -> float:
    gpu, case, inputs = Gpu.default(), row.case, row.case.inputs(generator_for(row.case))
    arrays = [data.upload(gpu) if row.sampler else gpu.upload(data, row.repeats) for data in inputs]
    if case.in_place is not None:
        outs = [arrays[case.in_place]]
    else:
        if shape := case.keywords.get("input_shape"):
            case = replace(case, keywords={**case.keywords, "input_shape": (row.repeats * shape[0], *shape[1:])})
        results = case.bind(arrays)()
        outs = list(results) if isinstance(results, tuple) else [results]
    return stopwatch.milliseconds(case.bind(arrays, outs), repeats=3)


def main() -> None:
    declarations, ratios = all_declarations(), dict[tuple[str, int], list[float]]()
    rows = (row for name in ("GaussianPool", "NearestUpsample", "Argsort") for row in declarations[name].benchmarks())
    pairs = [(row, replace(row, repeats=10 * row.repeats), 10) for row in rows]
    with KernelRegistry():
        stopwatch = Stopwatch()
        factor = min(int(Gpu.default().free_bytes() / 11.5e9), 10)  # The largest row moves 11 GB.
        pairs += [(*both, factor) for both in zip(volume_rows(1), volume_rows(factor), strict=True)]
        for small, large, times in pairs:
            ratio = milliseconds(large, stopwatch) / milliseconds(small, stopwatch) / times
            ratios.setdefault((type(small.case.layer).__name__, times), []).append(ratio)
    print("| layer | size | time per element |\n|---|---|---|")
    for (layer, times), found in ratios.items():
        print(f"| {layer} | {times} times | {min(found):.2f} to {max(found):.2f} |")


if __name__ == "__main__":
    main()
