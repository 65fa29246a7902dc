"""`pycudaops selftest` and `pycudaops bench`."""

import dataclasses
import importlib.util
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pycudaops.cli.common import CannotRun, progress_bar, runnable, say
from pycudaops.runtime.cuda import cards
from pycudaops.testing import LAUNCH_SECONDS

if TYPE_CHECKING:
    from pycudaops.testing.selftest.verdicts import Verdict
    from pycudaops.testing.timing.benchmark import Report

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")

_layers_argument = click.argument("layers", metavar="[LAYER | FILE.py | MODULE]...", nargs=-1)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = True) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    others = (Column(name, justify="right" if numbers else "left") for name in headings[1:])
    table = Table(headings[0], *others, box=box.SIMPLE)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    with console.capture() as captured:
        console.print(table)
    say(captured.get(), end="")


@contextmanager
def _known_layers() -> Iterator[None]:
    from pycudaops.testing.selftest.targets import UnknownTarget

    try:
        yield
    except UnknownTarget as error:
        raise click.BadParameter(str(error), param_hint="LAYER") from None


def _targets(names: Sequence[str]) -> list[str]:
    from pycudaops.testing.declarations import all_declarations

    return list(dict.fromkeys(names or all_declarations()))


@click.command()
@_layers_argument
@click.option("--emulate", is_flag=True, help="Run the kernels on the CPU, compiled by g++.")
@click.option(
    "--random", "count", type=click.IntRange(0), default=0, help="Run this many random cases of each instead."
)
@click.option("--seed", type=click.IntRange(0), default=0, help="The seed of the first random case.")
@click.option(
    "--as-card",
    type=click.Choice(list(cards.OLDER_CARDS), case_sensitive=False),
    help="Run an older card's plans and PTX on this one.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 10**6, min_open=True),
    default=LAUNCH_SECONDS,
    show_default=True,
    help="The seconds after which a kernel is taken to hang.",
)
@_json_option
def selftest(
    layers: tuple[str, ...], emulate: bool, count: int, seed: int, as_card: str | None, timeout: float, as_json: bool
) -> None:
    """Check kernels and gradients against their NumPy references: ours, or those that a file or module declares.

    Exits 0 on a pass, 1 on a failure, and 3 if it cannot run, or if some cases need a GPU.
    """
    from pycudaops.testing.selftest.verdicts import run

    if as_card and emulate:
        raise click.UsageError("--as-card needs a GPU, so it cannot go with --emulate")
    if as_card:
        cards.imitated = cards.OLDER_CARDS[as_card]
    with runnable(), _known_layers(), progress_bar() as progress:
        seeds = range(seed, seed + count)
        verdicts = run(_targets(layers), emulate=emulate, timeout=timeout, seeds=seeds, track=progress.track)
    status = 1 if any(each.failures for each in verdicts) else 3 if any(each.not_run for each in verdicts) else 0
    if as_json:
        say(json.dumps({"passed": not status, "layers": list(map(dataclasses.asdict, verdicts))}, indent=2))
    else:
        _print_verdicts(verdicts)
    raise SystemExit(status)


def _print_verdicts(verdicts: Sequence["Verdict"]) -> None:
    rows = []
    for each in verdicts:
        counts = ((len(each.failures), "failed"), (len(each.not_run), "not run"))
        result = ", ".join(f"{count} {what}" for count, what in counts if count) or "pass"
        rows.append((each.layer, str(each.cases), f"{each.worst_error:.2f} of tolerance", each.where, result))
    _print_table(("layer", "cases", "worst error", "ran on", "result"), rows, numbers=False)
    for each in verdicts:
        for line in (*(f"FAILED {text}" for text in each.failures), *(f"NOT RUN {text}" for text in each.not_run)):
            say(line)


def _check_plot(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:
        if path.suffix.lower() not in _PLOT_SUFFIXES:
            raise click.BadParameter(f"{path} must end in one of {', '.join(_PLOT_SUFFIXES)}")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise click.BadParameter(f"{path.parent} is not a folder that can be written")
        if not importlib.util.find_spec("matplotlib"):
            raise CannotRun("--plot needs matplotlib. Run `pip install matplotlib`")
    return path


def _print_report(report: "Report") -> None:
    say(f"{report.card} copies {report.copy_gb_per_s:.0f} GB/s, read plus written. Times are in ms.")
    peers = ["eager", "compiled"] if report.pytorch else []
    for layer in report.layers:
        rows = []
        for row in layer.rows:
            others = (f"{row.pytorch_ms[name]:.3f}" if name in row.pytorch_ms else "" for name in peers)
            rows.append((row.row, f"{row.floor_ms:.3f}", f"{row.ms:.3f}", f"{row.share:.0%}", *others))
        _print_table((layer.layer, "floor", "ours", "share", *(f"PyTorch {name}" for name in peers)), rows)
        host = ", ".join(f"{method} {us:.1f} us" for method, us in layer.host_us.items())
        if layer.tensor_host_us:
            host += ". On tensors: " + ", ".join(f"{method} {us:.1f} us" for method, us in layer.tensor_host_us.items())
        if layer.rows:
            lowest = min(row.share for row in layer.rows)
            say(f"Geometric mean {layer.mean_share:.0%}, lowest {lowest:.0%}. ", end="")
        say(f"Host time a call: {host}." if host else "")
    for name, table in report.tables.items():
        cells = (
            [f"{value:.2f}" if isinstance(value, float) else str(value) for value in row.values()] for row in table
        )
        _print_table((name, *list(table[0])[1:]), cells)


@click.command()
@_layers_argument
@_json_option
@click.option(
    "--plot", type=click.Path(dir_okay=False, path_type=Path), callback=_check_plot, help="Save a chart here."
)
@click.option("--no-peers", is_flag=True, help="Leave out PyTorch, whose compiler takes most of the time.")
def bench(layers: tuple[str, ...], as_json: bool, plot: Path | None, no_peers: bool) -> None:
    """Time our layers, or those that a file or module declares, beside the copy floor and any PyTorch.

    LAYER may also be Everyday, for calls as people write them, FirstCalls, for the time to compile, or CorrBlock.

    Exits 1 if a row fails, after timing the others, and 3 if it cannot run.
    """
    from pycudaops.testing.selftest.targets import find_declarations
    from pycudaops.testing.timing import benchmark

    with runnable(), _known_layers(), progress_bar() as progress:
        tables = [name for name in benchmark.TABLES if name in layers or not layers]
        targets = [name for name in _targets(layers) if name not in tables]
        declarations = [found for target in targets for found in find_declarations(target)]
        if plot and not any(next(iter(declaration.benchmarks()), None) for declaration in declarations):
            cause = f"the chart is of shares of the floor, and {' or '.join(layers)} has none"
            raise click.BadParameter(cause, param_hint="--plot")
        report = benchmark.run(declarations, progress.track, peers=not no_peers, tables=tables)
    if as_json:
        fields = dataclasses.asdict(report)
        measured = {name.lower(): rows for name, rows in fields.pop("tables").items()}
        say(json.dumps(fields | measured, indent=2))
    else:
        _print_report(report)
    if plot and any(layer.rows for layer in report.layers):
        from pycudaops.testing.timing import chart

        chart.save(chart.draw(report), plot)
    if report.failures:
        raise click.ClickException("\n".join(report.failures))
