"""Failures of the device or the tools. Bad arguments raise ValueError or TypeError instead."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every device, compiler and installation failure."""


class UnavailableError(Error):
    """Something that the GPU path needs is missing. The message says how to get it."""


class CompileError(Error):
    """A kernel did not compile. The message holds the compiler's output."""


class PlanError(Error, ValueError):
    """A plan does not fit its kernels or the card. Nothing has been launched."""


class DeviceError(Error):
    """The driver refused a call, or a kernel failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device has too little free memory."""


def name_owner(error: Exception, owner: str) -> None:
    """Begin the message of `error` with the layer or kernel that was called. The traceback stays as it is."""
    if not str(error).startswith(f"{owner}: "):
        error.args = (f"{owner}: {error}",)


@contextmanager
def arguments_of(owner: str) -> Iterator[None]:
    """Put this around checks that do not know whose arguments they check."""
    try:
        yield
    except (ValueError, TypeError) as error:
        name_owner(error, owner)
        raise
