"""Runs plans in one context, and keeps the modules, prepared functions and scratch space that they need."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pycudaops.core.errors import DeviceError, OutOfMemoryError
from pycudaops.core.plan import Launch, Plan, Slot, Source, round_up
from pycudaops.runtime import libcuda
from pycudaops.runtime.compiler import Module, load_module
from pycudaops.runtime.context import Allocation, Context
from pycudaops.runtime.signature import Signature

_DEFAULT_SHARED_BYTES = 48 * 1024
_SCRATCH_ALIGNMENT = 256

_launchers: dict[Context, "Launcher"] = {}


class Function:
    """A kernel of one context, prepared with the format of its own signature."""

    def __init__(self, context: Context, module: Module, name: str) -> None:
        self.context = context
        self.signature: Signature = module.signatures[name]
        with context.current():
            self._prepared = module.loaded.get_function(name).prepare([self.signature.format])
            self._shared_limit = context.limits.shared_bytes - self._prepared.shared_size_bytes
            if self._shared_limit > _DEFAULT_SHARED_BYTES:
                attribute = context.cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._prepared.set_attribute(attribute, self._shared_limit)

    def launch(
        self, grid: tuple[int, ...], block: tuple[int, ...], shared: int, stream: Any, arguments: Sequence[Any]
    ) -> None:
        """Launch with arguments that the signature has converted."""
        switch = libcuda.current_context() != self.context.handle
        if switch:
            libcuda.push_context(self.context.handle)  # A launch does not look at PyCUDA's own stack.
        try:
            self._prepared.prepared_async_call(grid, block, stream, *arguments, shared_size=shared)
        except self.context.cuda.Error as error:
            raise DeviceError(f"{self.signature.kernel}<<<{grid}, {block}, {shared}>>>: {error}") from error
        finally:
            if switch:
                libcuda.pop_context()


class _Step(NamedTuple):
    """A launch that is ready to go: its arguments are `pick(values + constants)`."""

    function: Function
    grid: tuple[int]
    block: tuple[int, int, int]
    shared: int
    constants: tuple[Any, ...]
    pick: Callable[[tuple[Any, ...]], Sequence[Any]]


class Launcher:
    """Get it from `Launcher.of`. Any number of threads may use it at once."""

    def __init__(self, context: Context) -> None:
        self.context, self.limits = context, context.limits
        self._modules: dict[Source, tuple[Module, dict[str, Function]]] = {}
        self._compiling: dict[Source, threading.Lock] = defaultdict(threading.Lock)
        self._steps: WeakKeyDictionary[Plan, list[_Step]] = WeakKeyDictionary()
        self._scratch: dict[int, Allocation] = {}
        self._scratch_lock = threading.RLock()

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

    def release_scratch(self) -> None:
        with self._scratch_lock:
            self._scratch.clear()

    def run(self, plan: Plan, values: tuple[int | float, ...], stream: Any) -> None:
        """Queue `plan` on `stream`. `values` are the addresses and scalars that its slots refer to."""
        if not plan.scratch:
            self._launch(plan, values, stream)
            return
        sizes = [round_up(size, _SCRATCH_ALIGNMENT) for size in plan.scratch]
        key = 0 if stream is None else stream.handle
        with self._scratch_lock:  # Threads that share a stream share its scratch, so their launches must not mingle.
            if key not in self._scratch or self._scratch[key].size < sum(sizes):
                self._scratch.pop(key, None)
                self._scratch[key] = self.allocate(sum(sizes))
            start = self._scratch[key].address
            self._launch(plan, (*values, *(start + sum(sizes[:i]) for i in range(len(sizes)))), stream)

    def _launch(self, plan: Plan, values: tuple[int | float, ...], stream: Any) -> None:
        steps = self._steps.get(plan)
        if steps is None:
            steps = self._steps[plan] = [self._prepare(launch, values) for launch in plan.launches]
        for function, grid, block, shared, constants, pick in steps:
            function.launch(grid, block, shared, stream, pick(values + constants))

    def _prepare(self, launch: Launch, values: tuple[int | float, ...]) -> _Step:
        function = self.function(launch.source, launch.kernel)
        constants = tuple(function.signature.convert(launch.resolve(values)))
        indices = [a.index if isinstance(a, Slot) else len(values) + i for i, a in enumerate(launch.arguments)]
        grid, block = (launch.blocks,), (launch.threads, 1, 1)
        return _Step(function, grid, block, launch.shared_bytes, constants, itemgetter(*indices))
