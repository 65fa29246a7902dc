"""The `pycudaops` command. Each subcommand imports what it needs, so that the others start quickly."""

import dataclasses
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

from pycudaops import __version__
from pycudaops.core.errors import Error
from pycudaops.runtime.install import install_pycuda
from pycudaops.runtime.survey import survey

if TYPE_CHECKING:
    from pycudaops.testing.benchmark import Report
    from pycudaops.testing.cases import Declaration

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")

_layers_argument = click.argument("layers", metavar="[LAYER]...", nargs=-1)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


class _CannotRun(click.ClickException):
    exit_code = 3


@contextmanager
def _runnable() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _CannotRun(str(error)) from error


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _print(table: Table) -> None:
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


def _declarations(names: tuple[str, ...]) -> list["Declaration"]:
    from pycudaops.testing.declarations import all_declarations

    known = all_declarations()
    if unknown := [name for name in names if name not in known]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}", param_hint="LAYER")
    return [known[name] for name in dict.fromkeys(names or known)]


@click.group()
@click.version_option(__version__)
def main() -> None:
    """GPU layers on PyCUDA that run at the speed of the card's memory."""


@main.command()
def info() -> None:
    """Show the card, driver, nvcc, PyCUDA and cache, and how to get whatever is missing."""
    for part, finding in survey().items():
        click.echo(f"{part:<15}" + finding.replace("\n", "\n" + " " * 15))


@main.command()
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A .txt, .npz, .flo or .png file to write. May be repeated. Without it, the text goes to standard output.",
)
@click.option("--downscale", default=2, show_default=True, help="Match at the size divided by this whole factor.")
@click.option("--max-scale", default=1.0, show_default=True, help="Search over zooms up to this ratio, either way.")
@click.option("--max-rotation", default=0.0, show_default=True, help="Search over turns up to this many degrees.")
@click.option("--device", type=click.Choice(["auto", "gpu", "cpu"]), default="auto", show_default=True)
def match(a: Path, b: Path, outputs: tuple[Path, ...], **settings: Any) -> None:
    """Match image A to image B.

    Exits 1 on a bad file or a job too large for the memory, and 3 if the GPU cannot be used.
    """
    from pycudaops.matching import Matcher, files

    with _runnable(), warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        try:
            matches = files.match_files(Matcher(**settings), a, b, outputs)
        except (ValueError, MemoryError) as error:
            raise click.ClickException(str(error)) from error
    for warning in caught:
        click.echo(f"Warning: {warning.message}", err=True)
    if not outputs:
        click.echo(files.as_text(matches), nl=False)


@main.command("setup-gpu")
def setup_gpu() -> None:
    """Install nvcc and build PyCUDA in this environment.

    It needs g++, Python's headers and NVIDIA's driver 580 or later, but no CUDA toolkit.
    """
    with _runnable():
        install_pycuda(click.echo)
    click.echo("PyCUDA is installed. Check it with `pycudaops selftest`.")


@main.command()
@_layers_argument
@click.option("--emulate", is_flag=True, help="Run the kernels on the CPU, compiled by g++.")
@_json_option
def selftest(layers: tuple[str, ...], emulate: bool, as_json: bool) -> None:
    """Check every kernel against its NumPy definition.

    Exits 0 on a pass, 1 on a mismatch, and 3 if it cannot run.
    """
    from pycudaops.testing.selftest import check_layer

    with _runnable(), _progress() as progress:
        outcomes = [check_layer(declaration, emulate, progress.track) for declaration in _declarations(layers)]
    passed = not any(outcome.failures for outcome in outcomes)
    if as_json:
        click.echo(json.dumps({"passed": passed, "layers": list(map(dataclasses.asdict, outcomes))}, indent=2))
    else:
        table = Table("layer", "cases", "worst error", "ran on", "result", box=box.SIMPLE)
        for o in outcomes:
            result = f"{len(o.failures)} failed" if o.failures else "pass"
            table.add_row(o.layer, str(o.cases), f"{o.worst_error:.2f} of tolerance", o.where, result)
        _print(table)
        for failure in (failure for outcome in outcomes for failure in outcome.failures):
            click.echo(f"FAILED {failure}")
    raise SystemExit(0 if passed else 1)


def _check_plot(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:
        if path.suffix.lower() not in _PLOT_SUFFIXES:
            raise click.BadParameter(f"{path} must end in one of {', '.join(_PLOT_SUFFIXES)}")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise click.BadParameter(f"{path.parent} is not a folder that can be written")
        if not importlib.util.find_spec("matplotlib"):
            raise _CannotRun("--plot needs matplotlib. Run `pip install matplotlib`")
    return path


def _print_report(report: "Report") -> None:
    click.echo(f"{report.card} copies {report.copy_gb_per_s:.0f} GB/s, read plus written. Times are in ms.")
    peers = ["eager", "compiled"] if report.pytorch else []
    for layer in report.layers:
        numbers = ["floor", "ours", "share", *(f"PyTorch {name}" for name in peers)]
        table = Table(layer.layer, *(Column(name, justify="right") for name in numbers), box=box.SIMPLE)
        for row in layer.rows:
            others = (f"{row.pytorch_ms[name]:.3f}" if name in row.pytorch_ms else "" for name in peers)
            table.add_row(row.row, f"{row.floor_ms:.3f}", f"{row.ms:.3f}", f"{row.share:.0%}", *others)
        _print(table)
        host = ", ".join(f"{method} {us:.1f} us" for method, us in layer.host_us.items())
        if layer.tensor_host_us:
            host += ". On tensors: " + ", ".join(f"{method} {us:.1f} us" for method, us in layer.tensor_host_us.items())
        lowest = min(row.share for row in layer.rows)
        click.echo(f"Geometric mean {layer.mean_share:.0%}, lowest {lowest:.0%}. Host time a call: {host}.")
    if report.matcher:
        numbers = ["from pixel descriptors", "whole match", "device GB"]
        table = Table("Matcher", *(Column(name, justify="right") for name in numbers), box=box.SIMPLE)
        for timing in report.matcher:
            table.add_row(timing.row, f"{timing.ms:.1f}", f"{timing.whole_ms:.1f}", f"{timing.gigabytes:.2f}")
        _print(table)


@main.command()
@_layers_argument
@_json_option
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), callback=_check_plot, help="Save a chart here."
)
@click.option("--no-peers", is_flag=True, help="Leave out PyTorch, whose compiler takes most of the time.")
def bench(layers: tuple[str, ...], as_json: bool, plot: Path | None, no_peers: bool) -> None:
    """Time each layer beside the copy floor and, where it is installed, PyTorch.

    Exits 1 if a result is wrong, and 3 if it cannot run.
    """
    from pycudaops.testing import benchmark
    from pycudaops.testing.compare import Mismatch

    if plot and set(layers) == {"Matcher"}:
        raise click.BadParameter("the chart is of shares of the floor, and Matcher has none", param_hint="--plot")
    try:
        with _runnable(), _progress() as progress:
            report = benchmark.run(_declarations(layers), progress.track, peers=not no_peers)
    except Mismatch as error:
        raise click.ClickException(str(error)) from error
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        _print_report(report)
    if plot:
        from pycudaops.testing import chart

        chart.save(chart.draw(report), plot)
