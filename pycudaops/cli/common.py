"""What the subcommands share: paths, exit statuses, messages and progress bars."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pycudaops.core.errors import Error

if TYPE_CHECKING:
    from rich.progress import Progress

PATH = click.Path(path_type=Path, readable=False)

_OUT_OF_MEMORY = "the host is out of memory. Shrink the images, or give the process more"
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class CannotRun(click.ClickException):
    exit_code = 3


def search_options(command: Callable[..., None]) -> Callable[..., None]:
    option = partial(click.option, show_default=True)
    scale = option("--max-scale", default=1.0, help="Search over zooms up to this ratio, either way.")
    rotation = option("--max-rotation", default=0.0, help="Search over turns up to this many degrees.")
    return scale(rotation(command))


@contextmanager
def as_options(owner: str) -> Iterator[None]:
    """A value that `owner`'s constructor refuses is a bad option."""
    try:
        yield
    except ValueError as error:
        raise click.UsageError(str(error).removeprefix(f"{owner}: ")) from error


@contextmanager
def runnable() -> Iterator[None]:
    try:
        yield
    except (Error, ModuleNotFoundError) as error:
        raise CannotRun(str(error)) from error


@contextmanager
def matching_files() -> Iterator[None]:
    """A bad file, or a job too large for the memory, gets one line and status 1."""
    with runnable(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # of large images, transparency and odd tags
        for reader in ("PIL", "tifffile", "imagecodecs"):  # They log odd tags, and faults that they then raise.
            logging.getLogger(reader).setLevel(logging.CRITICAL)
        try:
            yield
        except (ValueError, MemoryError) as error:
            # Python's own MemoryError, and those of some libraries, have no text.
            raise click.ClickException(printable(str(error) or _OUT_OF_MEMORY)) from error


def printable(text: str) -> str:
    """Return one line that a terminal shows as it is. Files' names may hold escapes, which it would obey."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def warn(text: str) -> None:
    click.echo(f"Warning: {printable(text)}", err=True)


def say(text: str, end: str = "\n") -> None:
    """Write all of `text` to standard output, or fail with one line."""
    from pycudaops.files import outputs

    try:
        outputs.write({outputs.STANDARD_STREAM: (text + end).encode(errors="backslashreplace")})
    except ValueError as error:
        raise click.ClickException(str(error)) from error


def progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
