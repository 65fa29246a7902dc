"""Runs plans in one context, and keeps the modules, prepared functions and scratch space that they need."""

import struct
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import Any

from pycudaops.core.errors import DeviceError, OutOfMemoryError
from pycudaops.core.plan import Launch, Plan, Slot, Source, round_up
from pycudaops.runtime import driver, libcuda
from pycudaops.runtime.arrays import BoundPlan, Pool
from pycudaops.runtime.compiler import Module, load_module
from pycudaops.runtime.context import Allocation, Context
from pycudaops.runtime.signature import Signature
from pycudaops.runtime.streams import Lane, Lanes

_DEFAULT_SHARED_BYTES = 48 * 1024
_SCRATCH_ALIGNMENT = 256

_launchers: dict[Context, "Launcher"] = {}


Step = tuple["Function", tuple[int, ...], tuple[int, ...], int, tuple[Any, ...], Callable[[Any], Any]]
"""A launch that is ready to go: function, grid, block, shared bytes, constants, and `pick`.

The arguments are `pick(constants + values)`, where `values` change from call to call.
"""


class Function:
    """A kernel of one context, prepared with the format of its own signature."""

    def __init__(self, context: Context, module: Module, name: str) -> None:
        self.signature: Signature = module.signatures[name]
        self.pack = struct.Struct("=" + self.signature.format).pack
        with context.current():
            function = module.loaded.get_function(name)
            if (room := context.limits.shared_bytes - function.shared_size_bytes) > _DEFAULT_SHARED_BYTES:
                function.set_attribute(context.cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, room)
        # This is the last step of `prepared_async_call`, whose other steps cost 3 us.
        self.launch = function._launch_kernel


class Launcher:
    """Get it from `Launcher.of`. Any number of threads may use it at once."""

    def __init__(self, context: Context) -> None:
        self.context, self.limits = context, context.limits
        self._modules: dict[Source, tuple[Module, dict[str, Function]]] = {}
        self._compiling: dict[Source, threading.Lock] = defaultdict(threading.Lock)
        self._scratch: dict[int, Allocation] = {}
        self._scratch_lock = threading.RLock()
        self._lanes = Lanes(context)

    def __str__(self) -> str:
        return f"context {self.context.unique} on {self.context.device.name()}"

    @staticmethod
    def of(context: Context) -> "Launcher":
        return _launchers.get(context) or _launchers.setdefault(context, Launcher(context))

    def function(self, source: Source, name: str, *, refresh: bool = False) -> Function:
        """Return a kernel, compiled on first use and, with `refresh`, again if one of its files has changed."""
        with self._compiling[source]:
            if source not in self._modules or (refresh and not self._modules[source][0].binary.is_current()):
                with self.context.current():
                    self._modules[source] = load_module(source, self.context.architecture), {}
            module, functions = self._modules[source]
            if name not in module.signatures:
                raise ValueError(
                    f"KernelRegistry: name is {name!r}, but must be one of the kernels in {source.path}: "
                    f'{sorted(module.signatures)}. Declare kernels extern "C"'
                )
            if name not in functions:
                functions[name] = Function(self.context, module, name)
            return functions[name]

    def allocate(self, size: int) -> Allocation:
        try:
            return Allocation(self.context, size)
        except OutOfMemoryError:
            self.release_scratch()
        return Allocation(self.context, size)

    def free_bytes(self) -> int:
        """Return the device's free memory, and the scratch space that would be let go to make room."""
        with self._scratch_lock, self.context.current():
            return int(self.context.cuda.mem_get_info()[0]) + sum(held.size for held in self._scratch.values())

    def release_scratch(self) -> None:
        with self._scratch_lock:
            self._scratch.clear()

    def bind(self, plan: Plan, pool: Pool | None = None) -> BoundPlan:
        """Compile what `plan` needs, and return a function that queues it. Scratch is from `pool`, or else is kept."""
        queue = partial(self.queue, [self._prepare(launch) for launch in plan.launches])
        if not plan.scratch:
            return queue
        *offsets, total = accumulate((round_up(size, _SCRATCH_ALIGNMENT) for size in plan.scratch), initial=0)
        offsets += plan.places

        if pool:

            def queue_with_loan(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: Any) -> None:
                _loan, start = pool(self, total)  # The pool lends it again only to later work on the same stream.
                queue(addresses, (*scalars, *map(start.__add__, offsets)), stream)

            return queue_with_loan

        def queue_with_scratch(addresses: tuple[int, ...], scalars: tuple[float, ...], stream: Any) -> None:
            lane = self._lanes.of(stream[0]) if type(stream) is tuple else None
            key = 0 if stream is None else (lane.stream if lane else stream).handle
            with self._scratch_lock:  # Threads that share a stream share its scratch, so their launches must not mix.
                held = self._scratch.get(key)  # A finalizer may empty the dictionary at any moment.
                if held is None or held.size < total:
                    del held
                    self._scratch.pop(key, None)
                    held = self._scratch[key] = self.allocate(total)
                queue(addresses, (*scalars, *(held.address + offset for offset in offsets)), stream, lane)

        return queue_with_scratch

    def queue(
        self,
        steps: list[Step],
        addresses: tuple[int, ...],
        scalars: tuple[float, ...],
        stream: Any,
        lane: Lane | None = None,
    ) -> None:
        """Launch `steps` on a `View.stream`. Foreign streams take `lane`, by default that of the first."""
        switch = driver.forked or libcuda.context_id() != self.context.unique
        if switch:
            self.context.require_alive()
            libcuda.push_context(self.context.handle)  # A launch does not look at PyCUDA's own stack.
        try:
            if type(stream) is not tuple:
                return self._launch(steps, addresses + scalars, stream)
            lane = lane or self._lanes.of(stream[0])
            with lane.lock:
                lane.follow(stream)
                try:
                    self._launch(steps, addresses + scalars, lane.stream)
                finally:
                    lane.lead(stream)
        finally:
            if switch:
                libcuda.pop_context()

    def _launch(self, steps: list[Step], values: tuple[float, ...], stream: Any) -> None:
        try:
            for function, grid, block, shared, constants, pick in steps:
                function.launch(grid, block, function.pack(*pick(constants + values)), shared, stream)
        except self.context.cuda.Error as error:
            raise DeviceError(f"{function.signature.kernel}<<<{grid}, {block}, {shared}>>>: {error}") from error

    def _prepare(self, launch: Launch) -> Step:
        function = self.function(launch.source, launch.kernel)
        constants = tuple(function.signature.convert([0 if isinstance(a, Slot) else a for a in launch.arguments]))
        indices = [len(constants) + a.index if isinstance(a, Slot) else i for i, a in enumerate(launch.arguments)]
        return (function, (launch.blocks,), (launch.threads,), launch.shared_bytes, constants, itemgetter(*indices))
