"""`pycudaops match`: one pair of images, or a list of them."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pycudaops.cli.batches import Tally, interruptible
from pycudaops.cli.common import PATH, as_options, matching_files, search_options, warn

if TYPE_CHECKING:
    from pycudaops.matching import Matcher


def _downscale(text: str) -> int | str:
    if text != "auto" and not text.strip().isdecimal():
        raise ValueError(f"{text!r} must be a whole number, or auto")
    return text if text == "auto" else int(text)


def _matcher(**settings: Any) -> "Matcher":
    from pycudaops.matching import Matcher

    with as_options("Matcher"):
        matcher = Matcher(**settings)
    if matcher.max_rotation % 45 and matcher.max_rotation < 180:
        asked, reached = matcher.max_rotation, matcher.max_rotation // 45 * 45
        warn(f"turns come in steps of 45 degrees, so --max-rotation {asked:g} is the same as {reached:g}")
    if 1 < matcher.max_scale < 1.41:
        warn(f"zooms come in steps of 1.41, so --max-scale {matcher.max_scale:g} is the same as 1")
    return matcher


def _match_pair(matcher: "Matcher", a: Path, b: Path, paths: tuple[Path, ...]) -> None:
    from pycudaops.jobs import matches

    outputs = list(map(matches.Output.by_suffix, paths)) or [matches.STANDARD_OUTPUT]
    for warning in matches.save(outputs, matches.read_pair(a, b, outputs).match(matcher)).warnings:
        warn(warning)


@interruptible()
def _match_list(matcher: "Matcher", path: Path, overwrite: bool, scheduler: str | None) -> None:
    from pycudaops.files.records import Claim
    from pycudaops.jobs import devices, pair_list
    from pycudaops.jobs.ledger import Ledger, Making
    from pycudaops.jobs.match_job import REVISION, MatchJob

    listed, job, ledger, pairs = pair_list.read(path, warn), MatchJob(matcher), Ledger(overwrite, REVISION), []
    ledger.device, options = devices.expected(matcher.device, on_cluster=scheduler is not None), job.options
    for pair in listed:
        making = Making(sources=(pair.a, pair.b), options=options, named_by=path.name)
        verdict = ledger.enter(pair.output.path, making, frames=ledger.digest([(pair.a, 0), (pair.b, 0)]))
        if isinstance(verdict, Claim):
            pairs.append(pair._replace(claim=verdict))
    tally = Tally("matched", label=lambda line, _: f"line {line}")
    with tally.summarised(len(pairs), skipped=len(listed) - len(pairs)):
        tally.follow(job, pairs, scheduler, "Matching")
        tally.audit = ledger.close()


@click.command()
@click.argument("a", type=PATH, required=False)
@click.argument("b", type=PATH, required=False)
@click.option(
    "-o",
    "--output",
    "outputs",
    multiple=True,
    type=PATH,
    help="A .txt, .npz, .flo or .png file to write. May be repeated. Without it, the text goes to standard output.",
)
@click.option("--pairs", type=PATH, metavar="FILE", help="Match each line of this list: A, B and OUTPUT, between tabs.")
@click.option("--overwrite", is_flag=True, help="With --pairs, replace every output, whatever it was made from.")
@click.option("--scheduler", metavar="ADDRESS", help="With --pairs, run on the workers of this Dask scheduler.")
@click.option(
    "--downscale",
    type=_downscale,
    default="2",
    metavar="N|auto",
    show_default=True,
    help="Match at the size divided by this whole factor. With auto, no pair is more work than 1280 x 720 at 2.",
)
@search_options
@click.option("--max-motion", type=float, metavar="PIXELS", help="Let only positions within this distance compete.")
@click.option("--device", type=click.Choice(["auto", "gpu", "cpu"]), default="auto", show_default=True)
def match(
    a: Path | None,
    b: Path | None,
    outputs: tuple[Path, ...],
    pairs: Path | None,
    overwrite: bool,
    scheduler: str | None,
    **settings: Any,
) -> None:
    """Match image A to image B, or each pair in a list.

    For two images, an output that exists is replaced, as cp does. A list's outputs are kept if they are up to date, and
    another job's are replaced only with --overwrite.

    Exits 1 on a bad file, a job too large for the memory or a pair that failed, 2 on a bad option, and 3 if the GPU or
    the scheduler cannot be used.
    """
    with matching_files():
        if pairs is not None:
            if a or outputs:
                raise click.UsageError("--pairs takes no A, B or -o: the list names them.")
            _match_list(_matcher(**settings), pairs, overwrite, scheduler)
        elif overwrite or scheduler is not None:
            raise click.UsageError("--overwrite and --scheduler need --pairs.")
        elif a is None or b is None:
            raise click.UsageError("Give two images, A and B, or --pairs.")
        else:
            _match_pair(_matcher(**settings), a, b, outputs)
