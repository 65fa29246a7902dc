"""`densify`: flow at every pixel from sparse matches, by the interpolation of EpicFlow (Revaud et al., CVPR 2015).

Each pixel belongs to the match that is nearest along the image, where crossing an edge is far. Matches whose regions
touch are joined into a graph. Each gets an affine motion, fitted to its nearest in that graph, which its pixels follow.
"""

import warnings
from typing import Any

import numpy as np
import scipy  # Its subpackages load on first use, which spares the commands that need no flow half a second.

from pycudaops.core.elements import Array
from pycudaops.extend import Checker, ceil_div
from pycudaops.images import pictures

_FEWEST = 9

# Lengths in the image are in blocks of `downscale` pixels a side. A step to the next block is 1 long, plus the change
# in colour on the scale of 0 to 255.
_BLUR = 0.75  # of the image, before that change is taken
_NEIGHBOURS = 32  # in a fit
_REACH = 45.0  # the length of path at which a neighbour's weight is 1 / e
_TOLERANCE = 1.5  # the residual that halves a neighbour's weight in the next fit
_FITS = 5
_STIFFNESS = 4.0  # which keeps a fit to few matches from tilting
_CHUNK = 256  # matches whose distances are found at once


def _consistent(points: Array, motion: Array, downscale: int) -> Array:
    """Return the matches that move with at least 5 of their 9 nearest, themselves included."""
    _, nearest = scipy.spatial.KDTree(points).query(points, _FEWEST)
    alike = np.linalg.norm(motion[nearest] - motion[:, None], axis=2) <= 10 * downscale
    return np.flatnonzero(alike.sum(axis=1) >= 5)


def _steps(levels: Array, downscale: int) -> tuple[Array, Array, Array]:
    """Return the two ends and the length of each step between adjacent blocks of `downscale` pixels a side."""
    blurred = scipy.ndimage.gaussian_filter(levels, (_BLUR * downscale, _BLUR * downscale, 0), mode="nearest")
    y, x = (np.minimum(np.arange(0, side, downscale) + downscale // 2, side - 1) for side in levels.shape[:2])
    centres, nodes = blurred[y[:, None], x].astype(np.float64), np.arange(len(y) * len(x)).reshape(len(y), len(x))
    starts, ends = np.append(nodes[:-1], nodes[:, :-1]), np.append(nodes[1:], nodes[:, 1:])
    change = np.append(*(np.sqrt((np.diff(centres, axis=axis) ** 2).mean(axis=2)) for axis in (0, 1)))
    return starts, ends, 1 + change


def _regions(levels: Array, points: Array, downscale: int) -> tuple[Array, Array, Any]:
    """Return the matches that have a block to themselves, the one of those that owns each block, and their graph."""
    grid = tuple(ceil_div(side, downscale) for side in levels.shape[:2])
    x, y = ((points + 0.5) // downscale).astype(np.intp).T
    seeds, chosen = np.unique(np.ravel_multi_index((y, x), grid, mode="clip"), return_index=True)
    starts, ends, lengths = _steps(levels, downscale)
    blocks = scipy.sparse.csr_array((lengths, (starts, ends)), shape=(np.prod(grid),) * 2)
    distances, _, sources = scipy.sparse.csgraph.dijkstra(
        blocks, directed=False, indices=seeds, min_only=True, return_predecessors=True
    )
    owners = np.searchsorted(seeds, sources)

    border = owners[starts] != owners[ends]
    starts, ends = starts[border], ends[border]
    lengths = lengths[border] + distances[starts] + distances[ends]
    order = np.argsort(lengths, kind="stable")
    links, shortest = np.unique((owners[starts] * len(seeds) + owners[ends])[order], return_index=True)
    graph = scipy.sparse.csr_array((lengths[order][shortest], np.divmod(links, len(seeds))), shape=(len(seeds),) * 2)
    return chosen, owners.reshape(grid), graph


def _nearest_in_graph(graph: Any, points: Array) -> tuple[Array, Array]:
    """Return each match's nearest, and their distances. Paths stay near it in the plane, so the time is linear."""
    count, tree = min(_NEIGHBOURS, len(points)), scipy.spatial.KDTree(points)
    nearest, distances = np.empty((len(points), count), np.intp), np.empty((len(points), count))
    for first in range(0, len(points), _CHUNK):
        some = tree.indices[first : first + _CHUNK]
        around = np.unique(tree.query(points[some], min(2 * count, len(points)))[1])
        found = scipy.sparse.csgraph.dijkstra(
            graph[around][:, around], directed=False, indices=np.searchsorted(around, some), limit=6 * _REACH
        )
        best = np.argpartition(found, count - 1, axis=1)[:, :count]
        nearest[some], distances[some] = around[best], np.take_along_axis(found, best, axis=1)
    return nearest, distances


def _fit(points: Array, motion: Array, nearest: Array, distances: Array, downscale: int) -> Array:
    """Return (n, 3, 2): each match's motion at its own point, and the change in that with x and with y."""
    offsets = points[nearest] - points[:, None]
    terms, targets = np.concatenate([np.ones_like(offsets[..., :1]), offsets], axis=2), motion[nearest]
    weights = closeness = np.exp(-distances / _REACH)[..., None]
    stiffness = np.diag([0, 1, 1]) * _STIFFNESS * downscale**2
    for _ in range(_FITS):
        weighted = (terms * weights).transpose(0, 2, 1)
        scale = weights.max(axis=1, keepdims=True)
        fits: Array = np.linalg.solve(weighted @ terms + stiffness * scale, weighted @ targets)
        residuals = ((terms @ fits - targets) ** 2).sum(axis=2, keepdims=True)
        weights = closeness / (1 + residuals / (_TOLERANCE * downscale) ** 2)
    return fits


def densify(matches: Array, a: Any, downscale: int = 2) -> Array:
    """Return float32 (H, W, 2): the motion (u, v) of every pixel of image `a`.

    `matches` has rows that begin `x1 y1 x2 y2`, and `downscale` is the one that they were found with. Matches that move
    unlike their neighbours are dropped. If fewer than nine are left, the flow is unknown: NaN, with a warning.
    But if every match stands still, so does every pixel.
    """
    flow, warning = interpolate(matches, a, downscale)
    if warning:
        warnings.warn(f"densify: {warning}", stacklevel=2)
    return flow


def interpolate(matches: Array, a: Any, downscale: int) -> tuple[Array, str]:
    """Return `densify`'s flow and its warning, if any. Python's warnings cannot be told apart by thread."""
    downscale, image = Checker("densify").integer("downscale", downscale), pictures.prepare("densify", "a", a)
    given = np.asarray(matches, np.float64)
    if given.ndim != 2 or given.shape[1] < 4:
        raise ValueError(f"densify: matches has shape {given.shape}, but must be (n, 4 or more)")
    if not np.isfinite(given[:, :4]).all():
        raise ValueError("densify: matches holds NaN or an infinity, but its coordinates must be finite")
    rows, columns = image.pixels.shape[:2]
    if (outside := given[((given[:, :2] < -1) | (given[:, :2] > (columns, rows))).any(axis=1)]).size:
        raise ValueError(f"densify: a match starts at {outside[0, :2].tolist()}, but must be in a, {columns} x {rows}")
    points, motion = given[:, :2], given[:, 2:4] - given[:, :2]
    if len(points) and not motion.any():  # A still frame of stripes has only a few matches, but they leave no doubt.
        return np.zeros((rows, columns, 2), np.float32), ""
    kept = _consistent(points, motion, downscale) if len(points) >= _FEWEST else np.arange(len(points))
    if len(kept) < _FEWEST:
        warning = f"only {len(kept)} matches agree with their neighbours, so the flow is unknown"
        return np.full((rows, columns, 2), np.nan, np.float32), warning

    chosen, owners, graph = _regions(image.levels, points[kept], downscale)
    points, motion = points[kept][chosen], motion[kept][chosen]
    fits = _fit(points, motion, *_nearest_in_graph(graph, points), downscale)
    fits[:, 0] -= (points[:, None] @ fits[:, 1:])[:, 0]
    y, x = np.arange(rows)[:, None], np.arange(columns)
    at_origin, with_x, with_y = fits.astype(np.float32).transpose(1, 0, 2)[:, owners[y // downscale, x // downscale]]
    return at_origin + with_x * x[:, None].astype(np.float32) + with_y * y[..., None].astype(np.float32), ""
