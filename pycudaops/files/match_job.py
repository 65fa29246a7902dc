"""Matching a list of pairs, as a `batch.Job`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from pycudaops.files import matches, outputs
from pycudaops.files.batch import Outcome
from pycudaops.files.pair_list import Pair
from pycudaops.matching.matcher import Matcher


def _read(pair: Pair) -> matches.Images:
    outputs.make_folders([pair.output.path])
    return matches.read_pair(pair.a, pair.b, [pair.output])


@dataclass(frozen=True)
class MatchJob:
    matcher: Matcher

    def read(self, pairs: Sequence[Pair], pool: Executor) -> Iterator[Callable[[], matches.Images]]:
        return (pool.submit(_read, pair).result for pair in pairs)

    def compute(self, pair: Pair, images: matches.Images) -> matches.Matched:
        return images.match(self.matcher)

    def write(self, pair: Pair, matched: matches.Matched) -> Outcome:
        return Outcome(pair.number, warnings=matches.save([pair.output], matched).warnings)
