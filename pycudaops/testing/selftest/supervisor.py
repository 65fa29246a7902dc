"""Gives the self-test's assignments to worker processes, and replaces one that crashes or hangs."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self

from pycudaops.core.cores import core_count
from pycudaops.core.errors import UnavailableError
from pycudaops.testing.selftest.worker import Assignment, Finding, Running, Setup

_MOST_WORKERS = 16  # Most of the time is the compiler's.
_CARD_BYTES_EACH = 4 * 10**9  # Each has a context of its own.
_SECONDS_TO_END = 30

# It must import this very copy of the package, wherever that was found.
_PROGRAM = "import sys; sys.path.insert(0, sys.argv[2]); from pycudaops.testing.selftest import worker; worker.main()"


class _Worker:
    def __init__(self, setup: Setup, folder: str) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), str(Path(__file__).parents[3])]
        # What a user's kernel prints goes to standard error, so that it cannot spoil a report in JSON.
        with theirs:
            self._process = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=2,
                env=os.environ | {"TMPDIR": folder},
            )
        self._connection.send(setup)
        try:
            self.ready = self._receive()
        except EOFError:
            raise UnavailableError(f"the self-test's worker did not start: it {self._ending()}") from None

    def _receive(self) -> Any:
        if isinstance(message := self._connection.recv(), Exception):
            self.stop()
            raise message
        return message

    def _ending(self) -> str:
        status = self._process.wait()
        return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"

    def attempt(self, assignment: Assignment, timeout: float) -> Finding:
        kernel = None
        try:
            self._connection.send(assignment)
            while self._connection.poll(timeout if kernel else None):
                if not isinstance(message := self._receive(), Running):
                    return Finding(*message)
                kernel = message.kernel
            failure = f"the kernel {kernel} had not ended after {timeout:g} s. If it is only slow, raise the timeout"
        except (EOFError, OSError):
            failure = f"{f'the kernel {kernel}' if kernel else 'its process'} {self._ending()}"
        return Finding(failure=failure, is_last=True)

    def kill(self) -> None:
        with self._process:
            self._process.kill()

    def stop(self) -> None:
        """Let it end by itself if it will, which lets a sanitizer report."""
        with suppress(OSError, subprocess.TimeoutExpired):
            self._connection.send(None)
            self._process.wait(_SECONDS_TO_END)
        self.kill()


class Supervisor:
    """Use it in a `with`. It raises `UnavailableError` if the self-test cannot run. `timeout` is for one launch."""

    def __init__(self, setup: Setup, timeout: float) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # A crash leaves a worker's files there.
        self._setup, self._timeout, first = setup, timeout, _Worker(setup, self._folder.name)
        self._workers, self._idle = [first], SimpleQueue[_Worker]()
        self._idle.put(first)
        self.where, card_bytes = first.ready
        room = _MOST_WORKERS if card_bytes is None else max(card_bytes // _CARD_BYTES_EACH, 1)
        self._threads = ThreadPoolExecutor(min(core_count(), _MOST_WORKERS, room))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with ThreadPoolExecutor(_MOST_WORKERS) as ending:
            ending.map(_Worker.kill if error else _Worker.stop, self._workers)
        self._folder.cleanup()

    def findings(self, assignments: Sequence[Assignment]) -> Iterator[Finding]:
        """Start all the assignments, and give their findings in order."""
        return self._threads.map(self._attempt, assignments)

    def _attempt(self, assignment: Assignment) -> Finding:
        worker = self._free_worker()
        if (finding := worker.attempt(assignment, self._timeout)).is_last:
            worker.kill()
            self._workers.remove(worker)
        else:
            self._idle.put(worker)
        return finding

    def _free_worker(self) -> _Worker:
        with suppress(Empty):
            return self._idle.get_nowait()
        while True:
            try:
                self._workers.append(worker := _Worker(self._setup, self._folder.name))
                return worker
            except UnavailableError:  # The card may be full, or allow only one process.
                if not self._workers:
                    raise
            while self._workers:
                with suppress(Empty):
                    return self._idle.get(timeout=1)
