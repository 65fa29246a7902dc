"""Devices that run a plan one launch at a time, so that a fault is laid at the right kernel's door."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pycudaops.core.errors import CompileError, DeviceError, Error
from pycudaops.core.plan import SCRATCH, Buffer, Launch, Plan, describe_array
from pycudaops.core.source import Source
from pycudaops.runtime.arrays import view
from pycudaops.runtime.compile.compiler import check_compiles
from pycudaops.runtime.device import BoundPlan, Device, ScratchLender, Streams
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.kernels import GUARD
from pycudaops.testing.emulator import LIMITS, Emulator, KernelFault
from pycudaops.testing.emulator.compiler import compile_for_host

_GUARD_BYTES = 4096
_NARROW, _WIDE = ("WIDE_INDEX", "0"), ("WIDE_INDEX", "1")


class NeedsGpu(Error):
    """A kernel compiles, but uses what host emulation lacks."""


@dataclass(eq=False)
class Watch:
    """How one run of a case is watched, and what it launched."""

    announce: Callable[[str | None], None] = lambda _: None  # is told of each kernel as it starts, and None as it ends
    widens: bool = False  # whether WIDE_INDEX is 1 wherever a plan gave 0
    uses_nvcc: bool = False  # whether emulated kernels must also compile for a card
    could_widen: set[tuple[object, str]] = field(default_factory=set)  # the files and kernels that were given that 0

    def adjust(self, plan: Plan) -> Plan:
        narrow = [launch for launch in plan.launches if _NARROW in launch.source.macros]
        self.could_widen.update((launch.source.path, launch.kernel) for launch in narrow)
        if not self.widens:
            return plan
        return plan._replace(launches=tuple(each._replace(source=_widened(each.source)) for each in plan.launches))

    def bind(self, device: Device, bind: Callable[[Plan], BoundPlan], plan: Plan) -> BoundPlan:
        """Scratch space starts poisoned, and each array in it lies between guard values."""
        bind(plan)  # This compiles side by side, and checks all the launches before any runs.
        steps = [(launch, bind(Plan((launch,), 0, plan.arrays))) for launch in plan.launches]
        arrays = [array for array in plan.arrays if array.slot == SCRATCH]

        def run(values: tuple[Any, ...], streams: Streams) -> None:
            fresh = np.full(plan.scratch_bytes, GUARD, np.uint8)
            for array in arrays:
                fresh[array.offset : array.offset + array.nbytes] = 0xFF
            address = view(_scratch := device.upload(fresh), "scratch").address
            device.wait(0)
            for launch, queue in steps:
                self.announce(launch.kernel)
                try:
                    queue((*values, address), streams)
                    device.wait(streams[0])
                except DeviceError as error:
                    raise DeviceError(f"{error}, in {launch}") from error
                finally:
                    self.announce(None)
                for array in arrays if device.limits.guard_bytes else ():
                    _check_guards(device, address, array, launch)

        return run


def _widened(source: Source) -> Source:
    return source._replace(macros=tuple(_WIDE if macro == _NARROW else macro for macro in source.macros))


def _check_guards(device: Device, scratch: int, array: Buffer, launch: Launch) -> None:
    """Two arrays share the gap between them, so each answers for the half that is nearer to it."""
    start, half = scratch + array.offset, _GUARD_BYTES // 2
    for side, address in (("after", start + array.nbytes), ("before", start - half)):
        if (device.read(address, (half,), np.dtype(np.uint8)) != GUARD).any():
            raise KernelFault(
                f"a write {side} the scratch array {describe_array(array.shape, array.dtype)} in {launch}"
            )


@dataclass(frozen=True)
class _WatchedEmulator(Emulator):
    watch: Watch = field(default_factory=Watch)

    def bind(self, plan: Plan, pool: ScratchLender | None, loaded: dict[Any, Any]) -> BoundPlan:
        plan, bind = self.watch.adjust(plan), super().bind
        sources = list(dict.fromkeys(launch.source for launch in plan.launches))
        compiled = [
            source for source in sources if self.watch.uses_nvcc and check_compiles(source, LIMITS.architecture)
        ]
        for source in compiled:
            try:
                compile_for_host(source)
            except CompileError:
                raise NeedsGpu(f"{source.path.name} compiled, and needs a GPU to run") from None
        return self.watch.bind(self, lambda part: bind(part, None, loaded), plan)


class _WatchedGpu(Gpu):
    def __init__(self, gpu: Gpu, watch: Watch, guard_bytes: int) -> None:
        super().__init__(gpu.context)
        self.modules, self.limits, self._watch = gpu.modules, gpu.limits._replace(guard_bytes=guard_bytes), watch

    def bind(self, plan: Plan, pool: ScratchLender | None, loaded: dict[Any, Any]) -> BoundPlan:
        bind = super().bind
        return self._watch.bind(self, lambda part: bind(part, None, loaded), self._watch.adjust(plan))


@contextmanager
def watched_device(watch: Watch, *, emulate: bool, is_first: bool) -> Iterator[Device]:
    """A first run has guards round its scratch arrays. In a later one they share memory, as they do for users."""
    guard_bytes = _GUARD_BYTES if is_first else 0
    if emulate:
        yield _WatchedEmulator(reverse=not is_first, limits=LIMITS._replace(guard_bytes=guard_bytes), watch=watch)
        return
    with (gpu := _WatchedGpu(Gpu.default(), watch, guard_bytes)).standing_in():
        try:
            yield gpu
        finally:
            gpu.release_memory()
