"""`Op`: all there is to say about one pass of one operator."""

from functools import cached_property
from typing import Any

from pycudaops.extend.caller import Caller, Owner
from pycudaops.extend.definition import Definition


class Op(Definition):
    """A `Definition` that can be called."""

    def __call__(self, *inputs: Any, out: Any = None, alpha: float = 1.0, beta: float = 0.0, **named: Any) -> Any:
        """Return `out = alpha * result + beta * out`, by the plan on device arrays and by the reference on the host."""
        arrays, scalars = self._caller.bind(inputs, named)
        return self._caller.call(arrays, out, alpha, beta, scalars)[0]

    @cached_property
    def _caller(self) -> Caller:
        return Caller(self, Owner(type(self).__name__), is_kept_by_op=True)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_caller"}
