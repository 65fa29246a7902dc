"""Scores the dense flow on every pair in a folder."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click
import numpy as np

from pycudaops.cli.common import matching_files
from pycudaops.files.images import read_image
from pycudaops.flow import Flow, read_flow
from pycudaops.images.accuracy import flow_scores


def score(flow: Flow, folder: Path) -> tuple[float, float, float]:
    a, b = (read_image(next(folder.glob(f"{name}.*"), folder / f"{name}.png")) for name in "ab")
    if (truth := read_flow(folder / "truth.png")).shape[:2] != a.shape[:2]:
        raise ValueError(f"{folder / 'truth.png'} must have the images' size")
    return flow_scores(flow.estimate(a, b).forward, truth)


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--quality", default="best")
@click.option("--device", default="auto")
def main(folder: Path, **settings: Any) -> None:
    """Score FOLDER, or each folder in it, that holds the images a and b, and truth.png in KITTI's format."""
    if not (pairs := sorted(path.parent for path in folder.rglob("truth.png"))):
        raise click.ClickException(f"there is no truth.png in {folder}")
    click.echo("| pair | mean error | within 1 px | within 3 px |\n|---|---|---|---|")
    with matching_files():
        flow, rows = Flow(**settings), []
        for pair in pairs:
            rows.append(score(flow, pair))
            click.echo("| {} | {:.2f} | {:.3f} | {:.3f} |".format(pair.name, *rows[-1]))
    click.echo("| all | {:.2f} | {:.3f} | {:.3f} |".format(*np.mean(rows, axis=0)))
    click.echo(f"The geometric mean of the errors is {geometric_mean(row[0] for row in rows):.3f}.")


if __name__ == "__main__":
    main()
