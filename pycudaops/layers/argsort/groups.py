"""Groups the terms of sums by their destination, so that a kernel can add them in a fixed order, with no atomics."""

from typing import NamedTuple

import numpy as np

from pycudaops.extend import Buffer, Planner, ceil_div
from pycudaops.layers.argsort import plan_wide
from pycudaops.layers.argsort.problem import Rows, SortProblem

GROUP_LIMIT = 2**31 - 2**10
"""There must be fewer items than this, and fewer groups."""

_THREADS = 256


class Groups(NamedTuple):
    """The items of group `g` are `order[starts[g] : starts[g + 1]]`, from the lowest to the highest."""

    sorted_keys: Buffer
    order: Buffer
    starts: Buffer


def plan_groups(p: Planner, keys: Buffer, groups: int) -> Groups:
    """`keys` has each item's group as a uint32. An item whose key is `groups` belongs to none."""
    row = 1, keys.size
    found = Groups(p.scratch(row, np.uint32), p.scratch(row, np.int32), p.scratch(groups + 1, np.int32))
    # The sorts within one block are compiled for a range of widths, so with those a new size would wait for nvcc.
    problem = SortProblem(p, keys.view(row), False, Rows(found.sorted_keys, found.order))
    plan_wide.sort(problem, Rows(problem.x, None))
    p.launch(
        p.source("argsort/groups.cu"),
        "find_starts",
        grid=ceil_div(groups + 1, _THREADS),
        block=_THREADS,
        sorted=found.sorted_keys,
        count=keys.size,
        starts=found.starts,
        groups=groups,
    )
    return found
