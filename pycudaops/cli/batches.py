"""Follows a run over many pairs, in this process or on a cluster, with a progress bar and a summary."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import click

from pycudaops.cli.common import printable, progress_bar, warn

if TYPE_CHECKING:
    from pycudaops.jobs.batch import Job, Outcome
    from pycudaops.jobs.ledger import Audit

_INTERRUPTED = 130
_MOST_NAMES = 5


@contextmanager
def interruptible() -> Iterator[None]:
    """Give Ctrl-C the shell's usual status, where click would give 1."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(_INTERRUPTED) from None


@contextmanager
def _noting_lost_interrupts() -> Iterator[threading.Event]:
    """Python ignores a Ctrl-C that lands in a destructor, and every array on the card has one. This sets an event."""
    was_interrupted, usual_hook = threading.Event(), sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            was_interrupted.set()
        else:
            usual_hook(unraisable)

    sys.unraisablehook = hook
    try:
        yield was_interrupted
    finally:
        sys.unraisablehook = usual_hook


def _some(paths: Sequence[str]) -> str:
    shown = ", ".join(printable(os.path.relpath(path)) for path in paths[:_MOST_NAMES])
    return shown + (f" and {len(paths) - _MOST_NAMES} more" if len(paths) > _MOST_NAMES else "")


class Tally:
    """`verb` is what a finished pair has been. `label` names the pairs from one number to another."""

    def __init__(self, verb: str, label: Callable[[int, int], str], merges_failures: bool = False) -> None:
        self._verb, self._label, self._merges_failures = verb, label, merges_failures
        self._finished: list[Outcome] = []
        self.cuts: set[int] = set()  # The caller adds those of the pairs that are kept.
        self.audit: Audit | None = None  # The caller sets it when the work is done.

    @property
    def has_failures(self) -> bool:
        return any(outcome.failure for outcome in self._finished)

    def follow(
        self,
        job: "Job",
        pairs: Sequence[Any],
        scheduler: str | None,
        description: str,
        run_length: int = 1,
        add_picture: Callable[[Any], None] | None = None,
    ) -> None:
        """Run `job` on each pair. A worker of `scheduler` takes `run_length` of them at a time."""
        if scheduler is None:
            from pycudaops.jobs import batch

            outcomes = batch.run(job, pairs)
        else:
            from pycudaops.jobs import cluster

            outcomes = cluster.run(job, pairs, run_length, scheduler, warn)
        with closing(outcomes), progress_bar() as progress, _noting_lost_interrupts() as was_interrupted:
            for outcome in progress.track(outcomes, total=len(pairs), description=description):
                self._finished.append(outcome._replace(picture=None))
                if outcome.is_cut:
                    self.cuts.add(outcome.number)
                for warning in outcome.warnings:
                    label = self._label(outcome.number, outcome.number)
                    progress.console.out(f"Warning: {label}: {printable(warning)}", highlight=False)
                if add_picture:
                    add_picture(outcome.picture)
                if was_interrupted.is_set():
                    raise KeyboardInterrupt

    @contextmanager
    def summarised(self, count: int, skipped: int) -> Iterator[None]:
        """Put this around the work on `count` pairs. However it ends, it says how far that got. It always exits."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self._summarise(skipped, count - len(self._finished), time.perf_counter() - start)
        raise SystemExit(int(self.has_failures or bool(self.audit and self.audit.changed)))

    def _failures(self) -> list[tuple[int, int, str]]:
        """Return the first and last numbers of each stretch of pairs that failed alike, and why."""
        stretches: list[tuple[int, int, str]] = []
        for number, failure in sorted(outcome[:2] for outcome in self._finished if outcome.failure):
            continues = self._merges_failures and stretches and stretches[-1][1:] == (number - 1, failure)
            stretches.append((stretches.pop()[0] if continues else number, number, failure))
        return stretches

    def _summarise(self, skipped: int, left: int, seconds: float) -> None:
        for number in sorted(self.cuts):
            click.echo(f"Cut: {self._label(number, number)}", err=True)
        for first, last, failure in self._failures():
            click.echo(f"Failed: {self._label(first, last)}: {printable(failure)}", err=True)
        if self.audit and self.audit.changed and not self.has_failures:  # A failed pair's outputs are among them.
            click.echo(f"Failed: something else changed {_some(self.audit.changed)} meanwhile. Run it again", err=True)
        if self.audit and self.audit.unnamed:
            click.echo(f"Left from earlier runs, and not named by this one: {_some(self.audit.unnamed)}", err=True)
        failed = sum(bool(outcome.failure) for outcome in self._finished)
        counts = (
            f"{len(self._finished) - failed} {self._verb} in {seconds:.1f} s, {skipped} already done, {failed} failed"
        )
        click.echo(counts + (f", {left} left. Run it again to go on." if left else "."), err=True)
