"""Works through a list of pairs on a Dask cluster. Only names travel, so its machines must share a file system."""

import logging
import pickle
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from functools import lru_cache
from itertools import islice
from typing import Any

from pycudaops.core.errors import Error, UnavailableError
from pycudaops.core.extras import needs_extra
from pycudaops.files import batch, matches
from pycudaops.files.batch import Outcome
from pycudaops.files.pair_list import Pair
from pycudaops.matching.matcher import Matcher

with needs_extra("cluster", "--scheduler"):
    import distributed

_CONNECTING_SECONDS = 10
_FIRST, _MOST = 64, 4096  # pairs submitted at once. Submitting takes time, so their number grows as pairs finish.

_matching = threading.Lock()  # A worker's threads read and write together, but its memory holds only one match.
_worker_matcher: Callable[[bytes], Matcher] = lru_cache(maxsize=1)(pickle.loads)


def _match_on_worker(pair: Pair, pickled_matcher: bytes) -> Outcome:
    def work() -> matches.Matched:
        images = batch.read(pair)
        with _matching:
            matched = images.match(_worker_matcher(pickled_matcher))
        return matches.save([pair.output], matched)

    return batch.attempt(pair, work)


def _connect(address: str) -> Any:
    for name in ("distributed", "distributed.client"):  # They log faults that Dask recovers from, or that we report.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        return distributed.Client(address, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UnavailableError(
            f"no Dask scheduler answers at {address!r} ({error}). Give the address that `dask scheduler` prints"
        ) from error


def _outcome(pair: Pair, future: Any) -> Outcome:
    try:
        outcome: Outcome = future.result()
    except distributed.KilledWorker:
        return Outcome(pair.line, "each worker that tried this pair died. See the workers' logs")
    except Error:
        raise
    except (CancelledError, OSError) as error:
        raise UnavailableError("the scheduler was lost. Check that it runs, and can be reached") from error
    except Exception as error:
        raise UnavailableError(f"a worker failed with {error!r}. Install this release of pycudaops on each") from error
    return outcome


def run(
    matcher: Matcher, pairs: Sequence[Pair], address: str, warn: Callable[[str], None]
) -> Generator[Outcome, None, None]:
    """Give each pair's outcome as it comes. The scheduler hands a dead worker's pairs to the others."""
    with _connect(address) as client:
        if pairs and not client.nthreads():
            warn(f"the scheduler has no workers yet. Start some with `dask worker {address}`")
        pickled, waiting, unsent = pickle.dumps(matcher), {}, iter(pairs)
        completed = distributed.as_completed(loop=client.loop)

        def submit(count: int) -> None:
            for pair in islice(unsent, count):
                future = client.submit(_match_on_worker, pair, pickled, pure=False, priority=-pair.line)
                waiting[future.key] = pair
                completed.add(future)

        submit(_FIRST)
        for future in completed:
            yield _outcome(waiting.pop(future.key), future)
            future.release()  # Or it would be matched again if its worker died.
            submit(min(2, _MOST - len(waiting)))
