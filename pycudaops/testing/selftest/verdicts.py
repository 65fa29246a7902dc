"""Checks each declared case against the NumPy reference, on the GPU or under emulation, and makes the bad calls."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pycudaops.extend import Declaration
from pycudaops.runtime.cuda import cards
from pycudaops.testing import Tracker
from pycudaops.testing.selftest.supervisor import Supervisor
from pycudaops.testing.selftest.targets import find_declarations
from pycudaops.testing.selftest.worker import Assignment, Finding, Setup


@dataclass
class Verdict:
    layer: str
    cases: int
    worst_error: float  # of the cases that passed, as a share of the tolerance
    where: str
    failures: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)  # the cases that compiled, and need a GPU

    def add(self, label: str, finding: Finding) -> None:
        self.worst_error = max(self.worst_error, finding.error)
        if finding.needs_gpu:
            self.not_run.append(label + finding.needs_gpu)
        if finding.failure:
            # A compiler's many lines are the same for each case, and are shown once.
            heading, _, details = finding.failure.partition("\n")
            is_repeated = details and any(earlier.endswith(details) for earlier in self.failures)
            self.failures.append(label + (f"{heading} (as above)" if is_repeated else finding.failure))


def _assignments(
    target: str, number: int, declaration: Declaration, seeds: Sequence[int]
) -> Iterator[tuple[str, Assignment]]:
    """Give each assignment with the words that begin its failure."""
    if seeds and declaration.random_case:
        for seed in seeds:
            yield f"seed {seed}: {declaration.random_case(seed)}: ", Assignment(target, number, "seed", seed)
    else:
        for i, case in enumerate(declaration.cases()):
            yield f"{case}: ", Assignment(target, number, "case", i)
    for i in range(len(declaration.bad_calls)):
        yield "", Assignment(target, number, "bad call", i)


def run(
    targets: Sequence[str], *, emulate: bool, timeout: float, seeds: Sequence[int] = (), track: Tracker | None = None
) -> list[Verdict]:
    """`targets` are for `find_declarations`. With `seeds`, random cases take the place of the fixed ones, if any."""
    layers = [
        (declaration.layer.__name__, list(_assignments(target, number, declaration, seeds)))
        for target in targets
        for number, declaration in enumerate(find_declarations(target))
    ]
    verdicts = []
    with Supervisor(Setup(emulate, cards.imitated, sys.path), timeout) as supervisor:
        findings = supervisor.findings([assignment for _, assignments in layers for _, assignment in assignments])
        for name, assignments in layers:
            cases = sum(assignment.kind != "bad call" for _, assignment in assignments)
            verdicts.append(verdict := Verdict(name, cases, 0.0, supervisor.where))
            theirs = itertools.islice(findings, len(assignments))
            tracked = track(theirs, total=len(assignments), description=name) if track else theirs
            for (label, _), finding in zip(assignments, tracked, strict=True):
                verdict.add(label, finding)
            if not cases:
                verdict.failures.append("no cases are declared")
    return verdicts
