"""One sort of the rows of a matrix, as the planners of its steps see it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import DType
from pycudaops.core.source import Source
from pycudaops.extend import Buffer, Planner, bits_type, is_float

DIGITS = 256  # A radix pass takes one byte of the keys.


class Rows(NamedTuple):
    values: Buffer
    indices: Any  # a Buffer, or None for 0, 1, 2, ...

    @property
    def width(self) -> int:
        return self.values.shape[1]


@lru_cache(maxsize=64)
def _key_macros(dtype: DType, descending: bool) -> dict[str, Any]:
    raw = bits_type(dtype)
    infinity = np.array(np.inf, dtype).view(raw).item() if is_float(dtype) else 0
    signed = dtype.kind not in "bu"
    return {"RAW": raw, "SIGNED": signed, "INFINITY_BITS": infinity, "DESCENDING": descending, "DIGITS": DIGITS}


@dataclass
class SortProblem:
    p: Planner
    x: Buffer
    descending: bool
    results: Rows
    inner: int = 1  # how far apart a row's items are, in `x` and the results. Only one launch can take more than 1.

    @property
    def count(self) -> int:
        """The number of rows."""
        return self.x.shape[0]

    def source(self, name: str, **macros: Any) -> Source:
        return self.p.source(f"argsort/{name}", **_key_macros(self.x.dtype, self.descending), **macros)

    def scratch_rows(self, width: int) -> Rows:
        return Rows(self.p.scratch((self.count, width), self.x.dtype), self.p.scratch((self.count, width), np.int32))

    def results_as_scratch(self) -> Rows:
        """Until the last step, indices have 32 bits."""
        values, indices = self.results
        return Rows(values, indices.view(indices.shape, np.int32))

    @staticmethod
    def arrays(rows: Rows, out: Rows) -> dict[str, Any]:
        """Return the arguments for a kernel's input and output."""
        return {"in": rows.values, "in_indices": rows.indices, "values": out.values, "indices": out.indices}
