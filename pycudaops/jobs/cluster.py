"""Works through pairs of images on a Dask cluster. Only names travel, so its machines must share a file system."""

import logging
import pickle
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from functools import lru_cache
from itertools import islice
from typing import Any

from pycudaops.core.errors import Error, UnavailableError
from pycudaops.core.extras import needs_extra
from pycudaops.jobs import batch
from pycudaops.jobs.batch import Job, Outcome

with needs_extra("cluster", "--scheduler"):
    import distributed

_CONNECTING_SECONDS = 10
_FIRST, _MOST = 64, 4096  # runs submitted at once. Submitting takes time, so their number grows as runs finish.

_worker_job: Callable[[bytes], Job] = lru_cache(maxsize=1)(pickle.loads)  # A job keeps its plans and its memory.


def _run_on_worker(pickled_pairs: bytes, pickled_job: bytes) -> list[Outcome]:
    """Both come as bytes, which Dask does not search for tasks."""
    return list(batch.run(_worker_job(pickled_job), pickle.loads(pickled_pairs)))


def _connect(address: str) -> Any:
    for name in ("distributed", "distributed.client"):  # They log faults that Dask recovers from, or that we report.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        # A client that is made with a bad address hangs at exit, and then prints a traceback.
        distributed.comm.resolve_address(address)
        return distributed.Client(address, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UnavailableError(
            f"no Dask scheduler answers at {address!r} ({error}). Give the address that `dask scheduler` prints"
        ) from error


def _outcomes(pairs: Sequence[Any], future: Any) -> list[Outcome]:
    try:
        outcomes: list[Outcome] = future.result()
    except distributed.KilledWorker:
        return [Outcome(pair.number, "each worker that tried this pair died. See the workers' logs") for pair in pairs]
    except Error:
        raise
    except (CancelledError, OSError) as error:
        raise UnavailableError("the scheduler was lost. Check that it runs, and can be reached") from error
    except Exception as error:
        raise UnavailableError(f"a worker failed with {error!r}. Install this release of pycudaops on each") from error
    return outcomes


def run(
    job: Job, pairs: Sequence[Any], run_length: int, address: str, warn: Callable[[str], None]
) -> Generator[Outcome, None, None]:
    """Give each pair's outcome as it comes. A worker takes a run of pairs, and a dead one's runs go to the others."""
    with _connect(address) as client:
        if pairs and not client.nthreads():
            warn(f"the scheduler has no workers yet. Start some with `dask worker {address}`")
        pickled, waiting, unsent = pickle.dumps(job), {}, iter(range(0, len(pairs), run_length))
        completed = distributed.as_completed(loop=client.loop)

        def submit(count: int) -> None:
            for start in islice(unsent, count):
                some = pairs[start : start + run_length]
                future = client.submit(_run_on_worker, pickle.dumps(some), pickled, pure=False, priority=-start)
                waiting[future.key] = some
                completed.add(future)

        submit(_FIRST)
        for future in completed:
            yield from _outcomes(waiting.pop(future.key), future)
            future.release()  # Or it would be run again if its worker died.
            submit(min(2, _MOST - len(waiting)))
