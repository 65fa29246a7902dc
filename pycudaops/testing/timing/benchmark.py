"""Times each declared row beside its floor and, where it is installed, PyTorch."""

import importlib
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from pycudaops.core.errors import Error, UnavailableError
from pycudaops.extend import Benchmark, Case, Declaration, Stopwatch
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing import Tracker
from pycudaops.testing.checks.compare import Mismatch
from pycudaops.testing.checks.samples import check_samples
from pycudaops.testing.timing import everyday, first_calls, lookups
from pycudaops.testing.timing.repeats import check_repeats

TABLES = {"Everyday": everyday.timings, "FirstCalls": first_calls.timings, "CorrBlock": lookups.timings}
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
    failures: list[str] = field(default_factory=list)

    @contextmanager
    def going_on_after(self, label: str) -> Iterator[None]:
        """One row's failure does not stop the others."""
        try:
            yield
        except UnavailableError:
            raise
        except (Mismatch, Error, ValueError, TypeError) as error:
            self.failures.append(f"{label}: {error}")


def _load_torch() -> Any:
    torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        return None
    torch.backends.cudnn.benchmark = True
    return torch


def _call_on_device(row: Benchmark) -> tuple[Callable[[], object], list[Any], list[Any]]:
    """Upload a row's case and check its results. Return the call, its inputs and its outputs."""
    try:
        arrays, outs = check_samples(row.case, row.sampler) if row.sampler else check_repeats(row.case, row.repeats)
    except Mismatch as error:
        raise Mismatch(f"{row.case}: {error}") from None
    return row.case.bind(arrays, outs, without="input_shape"), arrays, outs


def _tensors(torch: Any, arrays: list[Any]) -> list[Any]:
    return [None if array is None else torch.as_tensor(array, device="cuda") for array in arrays]


def time_row(row: Benchmark, stopwatch: Stopwatch, copy_rate: float, torch: Any = None) -> Timing:
    parts = [_call_on_device(part) for part in (row, *row.following)]
    floor = sum(array.nbytes for _, arrays, outs in parts for array in arrays + outs if array is not None) / copy_rate
    ms, (_, arrays, outs) = stopwatch.milliseconds(lambda: [call() for call, _, _ in parts]), parts[0]
    peers = {}
    for name, peer in row.peers.items() if torch else ():
        work = peer(torch, *_tensors(torch, arrays))
        # This only asks whether it is the same operator: PyTorch rounds weights and partial sums to the element type.
        if not torch.allclose(work(), _tensors(torch, outs)[0], rtol=0.02, atol=0.02):
            raise Mismatch(f"PyTorch ({name}) computes something else")
        peers[name] = stopwatch.milliseconds(work)
    return Timing(row.label, floor, ms, floor / ms, peers)


def _host_microseconds(case: Case, torch: Any = None) -> float:
    call, arrays, outs = _call_on_device(Benchmark("", case))
    if torch:
        call = case.bind(_tensors(torch, arrays), _tensors(torch, outs), without="input_shape")
    return everyday.microseconds([call], wait=lambda: Gpu.default().wait(stream=0))[0]


def _time_layer(report: Report, declaration: Declaration, track: Tracker, stopwatch: Stopwatch, torch: Any) -> None:
    name, rows, host, tensors = declaration.layer.__name__, [], {}, {}
    for case in declaration.tiny:
        with report.going_on_after(f"{name}, the host's time"):
            host[case.method] = _host_microseconds(case)
            if torch:
                tensors[case.method] = _host_microseconds(case, torch)
    for row in track(list(declaration.benchmarks()), description=name):
        with report.going_on_after(f"{name}, {row.label}"):
            rows.append(time_row(row, stopwatch, report.copy_gb_per_s * 1e6, torch))
    if rows or host:
        mean = geometric_mean(row.share for row in rows) if rows else None
        report.layers.append(LayerTimings(name, mean, host, rows, tensors))


def _add_table(report: Report, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
    with report.going_on_after(name):
        for row in rows:
            report.tables.setdefault(name, []).append(row)


def run(declarations: Sequence[Declaration], track: Tracker, peers: bool = True, tables: Sequence[str] = ()) -> Report:
    def measure() -> Report:
        stopwatch, torch = Stopwatch(), _load_torch() if peers else None
        card, version = Gpu.default().context.card.name, torch and str(torch.__version__)
        report = Report(card, stopwatch.copy_rate() / 1e6, version, layers=[])
        for declaration in declarations:
            _time_layer(report, declaration, track, stopwatch, torch)
            _add_table(report, name := declaration.layer.__name__, track(declaration.timings(), description=name))
        for name in tables:
            _add_table(report, name, track(TABLES[name](torch), description=name))
        return report

    # A launch is quickest with its context already current, as it is in most programs.
    return Gpu.default().context.call_with_pycuda(measure)
