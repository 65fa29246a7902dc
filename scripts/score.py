"""Scores the matcher on every pair in a folder."""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from pycudaops import Error
from pycudaops.files.images import read_image
from pycudaops.images.accuracy import flow_accuracy, precision
from pycudaops.matching import Matcher, densify


def score(matcher: Matcher, folder: Path) -> str:
    a, b = (read_image(folder / name) for name in ("a.png", "b.png"))
    with np.load(folder / "truth.npz") as stored:
        truth = stored["flow"]
    if truth.shape != (expected := (*a.shape[:2], 2)):
        raise ValueError(f"the flow in {folder} has shape {truth.shape}, but must be {expected}")
    matches, start = matcher.match(a, b), time.perf_counter()
    flow = densify(matches, a, matcher.downscale_for(a, b))
    seconds, (within_3, within_10) = time.perf_counter() - start, flow_accuracy(flow, truth)
    shares = f"{precision(matches, truth):.3f} | {within_3:.3f} | {within_10:.3f}"
    return f"| {folder.name} | {len(matches)} | {shares} | {seconds:.2f} s |"


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--downscale", default=2)
@click.option("--max-scale", default=1.0)
@click.option("--max-rotation", default=0.0)
@click.option("--max-motion", type=float)
@click.option("--device", default="auto")
def main(folder: Path, **settings: Any) -> None:
    """Score FOLDER, or each folder in it, that holds a.png, b.png and truth.npz.

    The last has `flow`, (H, W, 2) on a's grid, which is NaN where it is unknown.
    """
    if not (pairs := sorted(path.parent for path in folder.rglob("truth.npz"))):
        raise click.ClickException(f"there is no truth.npz in {folder}")
    click.echo("| pair | matches | precision | flow within 3 px | within 10 px | densify |\n|---|---|---|---|---|---|")
    try:
        matcher = Matcher(**settings)
        for pair in pairs:
            click.echo(score(matcher, pair))
    except (ValueError, KeyError, Error) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
