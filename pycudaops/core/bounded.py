"""The one cache for what is worked out from shapes, addresses and settings, of which a program can have any number."""

from collections import OrderedDict
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedCache(OrderedDict[_Key, _Value]):
    """A dictionary that drops its oldest entries to stay within `limit`. Add to it with `keep`.

    A lookup is a dictionary's own, and does not make its entry younger, because warm calls have no time to spare.
    Threads may share it with no lock, since each step here is one call that the GIL keeps whole.
    """

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def keep(self, key: _Key, value: _Value) -> _Value:
        self[key] = value
        while len(self) > self.limit:
            try:
                self.popitem(last=False)
            except KeyError:  # Another thread has emptied it.
                break
        return value
