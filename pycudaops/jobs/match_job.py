"""Matching a list of pairs, as a `batch.Job`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from pycudaops.files import outputs
from pycudaops.jobs import matches
from pycudaops.jobs.batch import Outcome
from pycudaops.jobs.pair_list import ListedPair
from pycudaops.matching.matcher import Matcher


def _read(pair: ListedPair) -> matches.ImagePair:
    outputs.make_folders([pair.output.path])
    return matches.read_pair(pair.a, pair.b, [pair.output])


@dataclass(frozen=True)
class MatchJob:
    matcher: Matcher

    def read(self, pairs: Sequence[ListedPair], pool: Executor) -> Iterator[Callable[[], matches.ImagePair]]:
        return (pool.submit(_read, pair).result for pair in pairs)

    def compute(self, pair: ListedPair, images: matches.ImagePair) -> matches.Matched:
        return images.match(self.matcher)

    def write(self, pair: ListedPair, matched: matches.Matched) -> Outcome:
        return Outcome(pair.number, warnings=matches.save([pair.output], matched).warnings)
