"""One case or one bad call of a declaration, tried in this process."""

import re
from collections.abc import Callable
from typing import TypeVar

from pycudaops.core.errors import CompileError
from pycudaops.extend import BadCall, Case
from pycudaops.runtime.compile import toolkit
from pycudaops.runtime.compile.choice import target_for
from pycudaops.runtime.cuda import cards
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.compare import Mismatch
from pycudaops.testing.checks.gradients import check_gradient
from pycudaops.testing.checks.kernels import Trial
from pycudaops.testing.checks.watching import Watch, watched_device
from pycudaops.testing.emulator import KernelFault

_T = TypeVar("_T")


def locate(emulate: bool) -> str:
    """Return where the self-test would run, or raise `UnavailableError`."""
    if emulate:
        toolkit.find_host_compiler(), toolkit.find_headers()
        return "host emulation"
    context = Gpu.default().context
    cards.require_supported(context.architecture)
    target, name = target_for(context.architecture), context.card.name
    return f"{name} as sm_{context.architecture}, from compute_{target.architecture}" if cards.imitated else name


class Checks:
    """Each method raises an error for what it finds. `announce` is told which kernel is running, and then None."""

    def __init__(self, emulate: bool, uses_nvcc: bool, announce: Callable[[str | None], None] = lambda _: None) -> None:
        self._emulate, self._uses_nvcc, self._announce = emulate, uses_nvcc, announce
        self._widened: set[object] = set()

    def _in_context(self, work: Callable[[], _T]) -> _T:
        """A launch asks which context is current. If none is, compute-sanitizer counts the answer as an error."""
        return work() if self._emulate else Gpu.default().context.call_with_pycuda(work)

    def _run(self, trial: Trial, *, is_first: bool, widens: bool = False) -> tuple[float, Watch]:
        watch = Watch(self._announce, widens, self._uses_nvcc)
        with watched_device(watch, emulate=self._emulate, is_first=is_first) as device:
            return self._in_context(lambda: trial.run(device)), watch

    def case(self, case: Case, *, checks_gradient: bool = True, widens: bool = True) -> float:
        """Run a case twice, under emulation once in each thread order, and return its worst error.

        Each variant takes a compilation, so it runs with wide indices only if its kernels have not yet, on such types.
        """
        trial = Trial(case)
        (first, watch), (second, _) = self._run(trial, is_first=True), self._run(trial, is_first=False)
        types = frozenset(array.dtype for array in trial.inputs if array is not None)
        if widens and (new := {(kernel, types) for kernel in watch.could_widen} - self._widened):
            self._widened |= new
            trial.forget_bits()  # A compiler may order the arithmetic of another variant differently.
            try:
                second = max(second, self._run(trial, is_first=False, widens=True)[0])
            except (Mismatch, KernelFault, CompileError) as error:
                raise type(error)(f"with WIDE_INDEX=1, {error}") from error
        if checks_gradient:
            check_gradient(case, trial.inputs)
        return max(first, second)

    def bad_call(self, bad: BadCall) -> None:
        try:
            with watched_device(Watch(self._announce), emulate=self._emulate, is_first=False) as device:
                self._in_context(lambda: bad.call(device.upload))
        except Exception as error:
            if isinstance(error, bad.error) and re.search(bad.message, str(error)):
                return
            happened = f"it raised {error!r}"
        else:
            happened = "it raised nothing"
        raise Mismatch(f"a bad call must raise {bad.error.__name__} with {bad.message!r}, but {happened}")


def run_case(case: Case, emulate: bool) -> float:
    """Check the kernels of one case as they are planned, and return the worst error."""
    return Checks(emulate, uses_nvcc=False).case(case, checks_gradient=False, widens=False)
