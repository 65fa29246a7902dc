"""What the subcommands share: paths, exit statuses and progress bars."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pycudaops.core.errors import Error

if TYPE_CHECKING:
    from rich.progress import Progress

PATH = click.Path(path_type=Path, readable=False)


class CannotRun(click.ClickException):
    exit_code = 3


@contextmanager
def runnable() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise CannotRun(str(error)) from error


@contextmanager
def matching_files() -> Iterator[None]:
    """A bad file, or a job too large for the memory, gets one line and status 1."""
    with runnable(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # of large images, transparency and odd tags
        logging.getLogger("PIL").setLevel(logging.CRITICAL)  # It logs some of the faults that it then raises.
        try:
            yield
        except (ValueError, MemoryError) as error:
            raise click.ClickException(str(error)) from error


def warn(text: str) -> None:
    click.echo(f"Warning: {text}", err=True)


def progress_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
