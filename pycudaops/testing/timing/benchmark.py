"""Times each declared row beside its floor and, where it is installed, PyTorch."""

import importlib
import importlib.util
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from pycudaops.extend import Benchmark, Case, Declaration, Stopwatch
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.registry import KernelRegistry
from pycudaops.testing.checks.compare import Mismatch, compare, generator_for, poison
from pycudaops.testing.checks.samples import check_samples
from pycudaops.testing.checks.selftest import Tracker
from pycudaops.testing.timing import everyday, first_calls

_HOST_CALLS = 5000

TABLES = {"Everyday": everyday.timings, "FirstCalls": first_calls.timings}
"""Those that belong to no one layer."""


@dataclass(frozen=True)
class Timing:
    row: str
    floor_ms: float
    ms: float
    share: float
    pytorch_ms: dict[str, float]


@dataclass(frozen=True)
class LayerTimings:
    layer: str
    mean_share: float | None
    host_us: dict[str, float]
    rows: list[Timing]
    tensor_host_us: dict[str, float] = field(default_factory=dict)  # on PyTorch's tensors


@dataclass(frozen=True)
class Report:
    card: str
    copy_gb_per_s: float
    pytorch: str | None
    layers: list[LayerTimings]
    tables: dict[str, list[Mapping[str, Any]]] = field(default_factory=dict)  # what declarations measure themselves


def _load_torch() -> Any:
    torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        return None
    torch.backends.cudnn.benchmark = True
    return torch


def _check_repeats(case: Case, repeats: int) -> tuple[list[Any], list[Any]]:
    gpu, inputs = Gpu.default(), case.inputs(generator_for(case))
    expected = case.results(inputs)
    arrays = [gpu.upload(data, repeats) for data in inputs]
    if case.in_place is None:
        outs = [gpu.upload(poison(result), repeats) for result in expected]
    else:
        outs = [arrays[case.in_place]]
    case.bind(arrays, outs, without="input_shape")()
    for out, result in zip(outs, expected, strict=True):
        periods = gpu.download(out).reshape(repeats, *result.shape)
        compare(periods[0], result, case.exact)
        bits = periods.view(f"u{periods.itemsize}")
        if not case.repeatable:
            compare(periods[-1], result)
        elif not (bits[1:] == bits[0]).all():
            raise Mismatch("equal inputs gave different results")
    return arrays, outs


def _call_on_device(row: Benchmark) -> tuple[Callable[[], object], list[Any], list[Any]]:
    """Upload a row's case and check its results. Return the call, its inputs and its outputs."""
    try:
        arrays, outs = check_samples(row.case, row.sampler) if row.sampler else _check_repeats(row.case, row.repeats)
    except Mismatch as error:
        raise Mismatch(f"{row.case}: {error}") from None
    return row.case.bind(arrays, outs, without="input_shape"), arrays, outs


def _tensors(torch: Any, arrays: list[Any]) -> list[Any]:
    return [torch.as_tensor(array, device="cuda") for array in arrays]


def time_row(row: Benchmark, stopwatch: Stopwatch, copy_rate: float, torch: Any = None) -> Timing:
    parts = [_call_on_device(part) for part in (row, *row.following)]
    floor = sum(array.nbytes for _, arrays, outs in parts for array in arrays + outs) / copy_rate
    ms, (_, arrays, outs) = stopwatch.milliseconds(lambda: [call() for call, _, _ in parts]), parts[0]
    peers = {}
    for name, peer in row.peers.items() if torch else ():
        work = peer(torch, *_tensors(torch, arrays))
        # This only asks whether it is the same operator: PyTorch rounds weights and partial sums to the element type.
        if not torch.allclose(work(), _tensors(torch, outs)[0], rtol=0.02, atol=0.02):
            raise Mismatch(f"{row.label}: PyTorch ({name}) computes something else")
        peers[name] = stopwatch.milliseconds(work)
    return Timing(row.label, floor, ms, floor / ms, peers)


def _host_microseconds(case: Case, torch: Any = None) -> float:
    call, arrays, outs = _call_on_device(Benchmark("", case))
    if torch:
        (call := case.bind(_tensors(torch, arrays), _tensors(torch, outs), without="input_shape"))()
    start = time.perf_counter()
    for _ in range(_HOST_CALLS):
        call()
    Gpu.default().wait(stream=0)
    return (time.perf_counter() - start) / _HOST_CALLS * 1e6


def run(declarations: Sequence[Declaration], track: Tracker, peers: bool = True, tables: Sequence[str] = ()) -> Report:
    with KernelRegistry():
        stopwatch, torch = Stopwatch(), _load_torch() if peers else None
        copy_rate = stopwatch.copy_rate()
        report = Report(Gpu.default().context.device.name(), copy_rate / 1e6, torch and str(torch.__version__), [])
        for declaration in declarations:
            name = declaration.layer.__name__
            host = {case.method: _host_microseconds(case) for case in declaration.tiny}
            tensors = {case.method: _host_microseconds(case, torch) for case in declaration.tiny if torch}
            pending = track(list(declaration.benchmarks()), description=name)
            if (rows := [time_row(row, stopwatch, copy_rate, torch) for row in pending]) or host:
                mean = geometric_mean(row.share for row in rows) if rows else None
                report.layers.append(LayerTimings(name, mean, host, rows, tensors))
            if table := list(track(declaration.timings(), description=name)):
                report.tables[name] = table
        for name in tables:
            report.tables[name] = list(track(TABLES[name](torch), description=name))
        return report
