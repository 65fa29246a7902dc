"""Matching a list of pairs, as a `batch.Job`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from pycudaops.core.hyperparameters import hyperparameters_of
from pycudaops.files import outputs
from pycudaops.jobs import devices, matches
from pycudaops.jobs.batch import Outcome
from pycudaops.jobs.pair_list import ListedPair
from pycudaops.matching.matcher import Matcher

REVISION = 1
"""Raise it with any change to the outputs, so that the command makes its stored ones again."""


def _read(pair: ListedPair) -> matches.ImagePair:
    outputs.make_folders([pair.output.path])
    return matches.read_pair(pair.a, pair.b, [pair.output])


@dataclass(frozen=True)
class MatchJob:
    matcher: Matcher

    @property
    def options(self) -> tuple[str, ...]:
        """Those that change an output's content, for its record. One that is at its default is left out."""
        given, defaults = hyperparameters_of(self.matcher), hyperparameters_of(Matcher())
        changed = {name: value for name, value in given.items() if name != "device" and value != defaults[name]}
        return "match", *(f"--{name.replace('_', '-')} {value}" for name, value in changed.items())

    def read(self, pairs: Sequence[ListedPair], pool: Executor) -> Iterator[Callable[[], matches.ImagePair]]:
        return (pool.submit(_read, pair).result for pair in pairs)

    def compute(self, pair: ListedPair, images: matches.ImagePair) -> matches.Matched:
        return images.match(self.matcher)

    def write(self, pair: ListedPair, matched: matches.Matched) -> Outcome:
        claims = pair.claim and {pair.output.path: pair.claim.fulfilled(devices.resolved(self.matcher.device))}
        return Outcome(pair.number, warnings=matches.save([pair.output], matched, claims).warnings)
