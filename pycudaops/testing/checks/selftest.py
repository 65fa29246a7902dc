"""Runs a declaration's cases against the NumPy reference, on the GPU or under emulation, and makes its bad calls."""

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pycudaops.core.cores import core_count
from pycudaops.core.errors import DeviceError
from pycudaops.extend import BadCall, Case, Declaration
from pycudaops.runtime.compile import toolkit
from pycudaops.runtime.compile.compiler import target_for
from pycudaops.runtime.cuda import cards
from pycudaops.runtime.device import Device
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.compare import Mismatch, check_case
from pycudaops.testing.emulator import Emulator, KernelFault

_T = TypeVar("_T")

Tracker = Callable[..., Iterable[Any]]
"""Passes a sequence through, showing progress, as rich's `Progress.track` does."""


@dataclass(frozen=True)
class Verdict:
    layer: str
    cases: int
    worst_error: float  # of the cases that passed, as a share of the tolerance
    where: str
    failures: list[str]


def locate(emulate: bool) -> str:
    """Return where the self-test would run, or raise `UnavailableError`."""
    if emulate:
        toolkit.find_host_compiler(), toolkit.find_headers()
        return "host emulation"
    context = Gpu.default().context
    cards.require_supported(context.architecture)
    target, name = target_for(context.architecture), str(context.device.name())
    return f"{name} as sm_{context.architecture}, from compute_{target.architecture}" if cards.imitated else name


def _devices(emulate: bool) -> list[Device]:
    return [Emulator(), Emulator(reverse=True)] if emulate else [Gpu.default(), Gpu.default()]


def _in_context(emulate: bool, work: Callable[[], _T]) -> _T:
    """A launch asks which context is current. If none is, compute-sanitizer counts the driver's answer as an error."""
    return work() if emulate else Gpu.default().context.call_with_pycuda(work)


def run_case(case: Case, emulate: bool) -> float:
    """Run `case` twice, under emulation once in each thread order, and return its worst error."""
    return _in_context(emulate, lambda: check_case(case, _devices(emulate)))


def _attempt(case: Case, emulate: bool) -> float | str:
    """Return the worst error, or what went wrong."""
    try:
        return run_case(case, emulate)
    except (Mismatch, KernelFault, DeviceError, ValueError, TypeError) as error:
        return f"{case}: {error}"


def _attempt_bad_call(bad: BadCall, emulate: bool) -> str | None:
    try:
        _in_context(emulate, lambda: bad.call(_devices(emulate)[0].upload))
    except Exception as error:
        if isinstance(error, bad.error) and re.search(bad.message, str(error)):
            return None
        happened = f"it raised {error!r}"
    else:
        happened = "it raised nothing"
    return f"a bad call must raise {bad.error.__name__} with {bad.message!r}, but {happened}"


def check_layer(declaration: Declaration, emulate: bool, track: Tracker, seeds: Sequence[int] = ()) -> Verdict:
    """With `seeds`, the declaration's random cases take the place of its fixed ones, if it has any."""
    where, name, draw = locate(emulate), declaration.layer.__name__, declaration.random_case
    cases = list(map(draw, seeds) if seeds and draw else declaration.cases())
    with ThreadPoolExecutor(min(core_count(), 16)) as pool:  # Most of the time is the compiler's.
        results = list(track(pool.map(partial(_attempt, emulate=emulate), cases), total=len(cases), description=name))
    labels = [f"seed {seed}: " for seed in seeds] if seeds and draw else [""] * len(cases)
    failures = [label + result for label, result in zip(labels, results, strict=True) if isinstance(result, str)]
    failures += filter(None, (_attempt_bad_call(bad, emulate) for bad in declaration.bad_calls))
    worst = max((result for result in results if not isinstance(result, str)), default=0.0)
    return Verdict(name, len(cases), worst, where, failures if cases else ["no cases are declared"])
