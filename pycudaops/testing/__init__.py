"""The self-test, the benchmark and host emulation, and the declarations that they walk."""

import os
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from pycudaops.core.errors import UnavailableError

__all__ = ["check_layers"]

Tracker = Callable[..., Iterable[Any]]
"""Passes a sequence through, showing progress, as rich's `Progress.track` does."""

LAUNCH_SECONDS = 20.0
"""By default, a kernel that runs for longer in the self-test is taken to hang."""


def check_layers(
    target: str | os.PathLike[str] | ModuleType, *, emulate: bool | None = None, timeout: float = LAUNCH_SECONDS
) -> None:
    """Run `pycudaops selftest` on a module or a file from a test of yours, and raise `AssertionError` if it fails.

    By default it emulates only if no GPU can be used. If some cases then need one, the test is skipped.
    """
    from unittest import SkipTest

    from pycudaops.testing.selftest.verdicts import run

    targets = [target.__name__ if isinstance(target, ModuleType) else os.fspath(target)]
    try:
        verdicts = run(targets, emulate=bool(emulate), timeout=timeout)
    except UnavailableError:
        if emulate is not None:
            raise
        verdicts = run(targets, emulate=True, timeout=timeout)
    if failures := [failure for verdict in verdicts for failure in verdict.failures]:
        raise AssertionError("\n".join(failures))
    if not_run := [case for verdict in verdicts for case in verdict.not_run]:
        raise SkipTest("\n".join(not_run))
