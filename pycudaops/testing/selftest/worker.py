"""The process that runs the self-test's cases, since a wrong kernel can crash it, hang it or spoil its context.

Its argument is the descriptor of a connection, which brings a `Setup`, and then one `Assignment` at a time.
"""

import os
import signal
import sys
import threading
import traceback
from functools import cache
from multiprocessing.connection import Connection
from typing import NamedTuple

from pycudaops.core.errors import DeviceError, Error, UnavailableError
from pycudaops.core.plan import Limits
from pycudaops.extend import Case, Declaration
from pycudaops.runtime.cuda import cards
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.attempts import Checks, locate
from pycudaops.testing.checks.compare import Mismatch
from pycudaops.testing.checks.watching import NeedsGpu
from pycudaops.testing.selftest.targets import find_declarations


class Setup(NamedTuple):
    emulate: bool
    imitated: Limits | None
    import_path: list[str]


class Ready(NamedTuple):
    where: str
    card_bytes: int | None


class Assignment(NamedTuple):
    target: str  # for `find_declarations`
    declaration: int  # its number among the target's
    kind: str  # "case", "seed" or "bad call"
    number: int


class Running(NamedTuple):
    kernel: str | None


class Finding(NamedTuple):
    error: float = 0.0  # the worst, as a share of the tolerance
    failure: str | None = None
    needs_gpu: str | None = None
    is_last: bool = False  # whether the worker can do no more


@cache
def _declarations(target: str) -> list[Declaration]:
    return find_declarations(target)


@cache
def _cases(target: str, declaration: int) -> list[Case]:
    return list(_declarations(target)[declaration].cases())


def _attempt(checks: Checks, assignment: Assignment) -> Finding:
    try:
        declaration = _declarations(assignment.target)[assignment.declaration]
        if assignment.kind == "bad call":
            checks.bad_call(declaration.bad_calls[assignment.number])
            return Finding()
        draw = declaration.random_case if assignment.kind == "seed" else None
        case = draw(assignment.number) if draw else _cases(assignment.target, assignment.declaration)[assignment.number]
        return Finding(checks.case(case, checks_gradient=declaration.check_gradient))
    except UnavailableError:
        raise
    except NeedsGpu as error:
        return Finding(needs_gpu=str(error))
    except (Mismatch, Error, ValueError, TypeError) as error:
        return Finding(failure=str(error), is_last=isinstance(error, DeviceError))
    except Exception:
        return Finding(failure=traceback.format_exc(limit=-3).rstrip())


def serve(connection: Connection) -> None:
    setup = connection.recv()
    sys.path[:], cards.imitated = setup.import_path, setup.imitated
    checks = Checks(setup.emulate, uses_nvcc=True, announce=lambda kernel: connection.send(Running(kernel)))
    try:
        where = locate(setup.emulate)
        connection.send(Ready(where, None if setup.emulate else Gpu.default().context.card.total_bytes))
        while assignment := connection.recv():
            connection.send(_attempt(checks, assignment))
    except (Error, ValueError) as error:
        connection.send(UnavailableError(str(error)))
    except EOFError:
        pass  # The supervisor has gone.


def _end_with_the_supervisor() -> None:
    """Standard input closes when that ends in any way. A kernel that hangs would otherwise run for ever."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, even inside a kernel, and says nothing.
    serve(Connection(int(sys.argv[1])))
