"""Other processes, which import this checkout."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]


def environment(**variables):
    """A variable set to None is removed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = os.environ | {"PYTHONPATH": path} | variables
    return {name: str(value) for name, value in merged.items() if value is not None}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def _allow_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore them.


@contextmanager
def started(module, *arguments, **options):
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, text=True, env=environment(), preexec_fn=_allow_interrupts, **options) as process:
        try:
            yield process
        finally:
            process.kill()
