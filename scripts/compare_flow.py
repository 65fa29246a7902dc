"""Compares `densify` with variational flow, on each folder that holds a.png, b.png and truth.npz.

    python scripts/compare_flow.py FOLDER

It needs opencv-contrib-python. Each cell is the mean end-point error, and the shares of pixels within 1 and 3 pixels.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from pycudaops.core.elements import Array
from pycudaops.files.images import read_image
from pycudaops.matching import Matcher, densify
from pycudaops.testing.accuracy import endpoint_errors


def cell(flow: Array, truth: Array) -> str:
    errors = endpoint_errors(flow, truth)
    return f"{errors.mean():.2f}, {np.mean(errors <= 1):.2f}, {np.mean(errors <= 3):.2f}"


def main(root: str) -> None:
    print("| pair | ours | ours, refined | OpenCV's DeepFlow |\n|---|---|---|---|")
    matcher = Matcher()
    for path in sorted(Path(root).rglob("truth.npz")):
        a, b = (read_image(path.with_name(name)) for name in ("a.png", "b.png"))
        if a.shape != b.shape:
            continue
        grey = [image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (a, b)]
        ours = densify(matcher.match(a, b), a)
        refined = cv2.VariationalRefinement.create().calc(*grey, ours.copy())
        variational = cv2.optflow.createOptFlow_DeepFlow().calc(*grey, None)
        with np.load(path) as stored:
            cells = [cell(flow, stored["flow"]) for flow in (ours, refined, variational)]
        print(f"| {' | '.join([path.parent.name, *cells])} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
