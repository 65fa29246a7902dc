"""The disk cache's limit, and compilations that run side by side."""

import os
import sys
import threading
import time
from pathlib import Path

import pytest

from pycudaops.core.source import Source
from pycudaops.runtime.compile import cache, parallel


def test_the_least_recently_used_entries_leave_a_full_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PYCUDAOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYCUDAOPS_CACHE_MB", "1")
    (own := tmp_path / "mine.bin").write_bytes(bytes(2 * 10**6))
    built = []

    def use(name):
        def build():
            built.append(name)
            return cache.Binary(bytes(400_000), "", {})

        for then, _, path in cache.entries():  # A file's time may be too coarse to order these.
            os.utime(path, ns=(then - 10**9,) * 2)
        cache.cached(Source.of(Path(name), {}, (), (), code=f"// {name}"), Path(sys.executable), None, build)

    for name in "abacab":
        use(name)
    assert (built, len(cache.entries()), own.exists()) == (list("abcb"), 2, True)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_says_so_on_a_terminal(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(parallel, "_QUIET_SECONDS", 0.02)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    parallel.run_compilers([lambda: time.sleep(0.3)])
    assert ("compiling kernels" in capsys.readouterr().err) == is_terminal


def test_jobs_run_together_and_the_first_error_is_raised(monkeypatch):
    monkeypatch.setattr(parallel, "core_count", lambda: 3)
    meeting = threading.Barrier(3, timeout=30)
    with pytest.raises(KeyError):
        parallel.run_compilers([meeting.wait, lambda: {}[meeting.wait()], lambda: [][meeting.wait()]])
