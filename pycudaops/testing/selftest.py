"""Runs every declared case against its layer's NumPy definition, on the GPU or under emulation."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from pycudaops.core.errors import DeviceError
from pycudaops.runtime import gpuarrays, toolkit
from pycudaops.runtime.context import Context
from pycudaops.runtime.registry import KernelRegistry
from pycudaops.testing.cases import Case, Declaration, Tracker
from pycudaops.testing.compare import Device, Mismatch, check_case
from pycudaops.testing.emulator import Emulator, KernelFault


@dataclass(frozen=True)
class Outcome:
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
    context = Context.default()
    toolkit.require_compilers(context.architecture)
    return str(context.device.name())


def run_case(case: Case, emulate: bool) -> float:
    """Run `case` twice, under emulation once in each thread order, and return its worst error."""
    devices: list[Device] = [Emulator(), Emulator(reverse=True)] if emulate else [gpuarrays, gpuarrays]
    with nullcontext() if emulate else KernelRegistry():
        return check_case(case, devices)


def attempt(case: Case, emulate: bool) -> float | str:
    """Return the worst error, or what went wrong."""
    try:
        return run_case(case, emulate)
    except (Mismatch, KernelFault, DeviceError) as error:
        return f"{case}: {error}"


def check_layer(declaration: Declaration, emulate: bool, track: Tracker) -> Outcome:
    where, cases = locate(emulate), list(declaration.cases())
    name = declaration.layer.__name__
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:  # Most of the time is the compiler's.
        results = list(track(pool.map(partial(attempt, emulate=emulate), cases), total=len(cases), description=name))
    failures = [result for result in results if isinstance(result, str)] if results else ["no cases are declared"]
    worst = max((result for result in results if not isinstance(result, str)), default=0.0)
    return Outcome(name, len(cases), worst, where, failures)
