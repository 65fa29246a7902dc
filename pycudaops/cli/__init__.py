"""The `pycudaops` command. Each subcommand imports what it needs, so that the others start quickly."""

import os
import sys
from typing import Any

import click

from pycudaops import __version__
from pycudaops.cli.checks import bench, selftest
from pycudaops.cli.common import printable, runnable, say
from pycudaops.cli.deepmatching import deepmatching
from pycudaops.cli.flow import flow
from pycudaops.cli.match import match
from pycudaops.cli.new import new


class _Program(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        if sys.stderr is None:
            # Messages would go to standard output, and libraries' to the next file that is opened.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            sys.stderr = open(2, "w")  # noqa: SIM115
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:  # Click's own messages quote arguments too.
            error.message = "\n".join(map(printable, error.message.split("\n")))  # type: ignore[misc]
            raise


@click.group(cls=_Program, commands=[bench, deepmatching, flow, match, new, selftest])
@click.version_option(__version__)
def main() -> None:
    """GPU layers on PyCUDA that run at the speed of the card's memory."""


@main.command()
def info() -> None:
    """Show the card, driver, compilers and cache, which compiler is used and why, and what to get if any is missing."""
    from pycudaops.runtime.setup.survey import survey

    for part, finding in survey().items():
        say(f"{part:<15}" + finding.replace("\n", "\n" + " " * 15))


@main.command("setup-gpu")
def setup_gpu() -> None:
    """Build PyCUDA in this environment, and install nvcc if need be.

    It needs g++, Python's headers and NVIDIA's driver. A driver before 580, or a V100, also needs a CUDA 12 toolkit.
    """
    from pycudaops.runtime.setup.install import install_pycuda

    with runnable():
        install_pycuda(click.echo)
    click.echo("PyCUDA is installed. Check it with `pycudaops selftest`.")
