"""Checks of hyperparameters and keywords. Each error names the layer, the argument, the value and the rule."""

from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

_T = TypeVar("_T")


class Checker:
    """Each check returns its value as a plain Python one. `owner` is a layer, or what errors should call it."""

    def __init__(self, owner: object) -> None:
        self.owner = owner if isinstance(owner, str) else type(owner).__name__

    def complaint(self, name: str, value: object, rule: str) -> str:
        return f"{self.owner}: {name} is {value!r}, but must be {rule}"

    def integer(self, name: str, value: Any, least: int = 1, most: int | None = None) -> int:
        if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
            raise TypeError(self.complaint(name, value, "an integer"))
        if int(value) < least:
            raise ValueError(self.complaint(name, value, f"at least {least}"))
        if most is not None and int(value) > most:
            raise ValueError(self.complaint(name, value, f"at most {most}"))
        return int(value)

    def real(self, name: str, value: Any) -> float:
        if not isinstance(value, Real):
            raise TypeError(self.complaint(name, value, "a real number"))
        return float(value)

    def magnitude(self, name: str, value: Any) -> float:
        if not 0 <= self.real(name, value) < np.inf:
            raise ValueError(self.complaint(name, value, "finite and not negative"))
        return float(value)

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise TypeError(self.complaint(name, value, "True or False"))
        return bool(value)

    def choice(self, name: str, value: _T, choices: Collection[str | None]) -> _T:
        if not isinstance(value, str | None) or value not in choices:
            raise ValueError(self.complaint(name, value, "one of " + ", ".join(map(repr, choices))))
        return value

    def pair(self, name: str, value: Any, check: Callable[[str, Any], _T]) -> tuple[_T, _T]:
        """Return one value, or a pair of them, as a pair."""
        first, second = self.several(name, value, check, count=2, rule="one value or a pair")
        return first, second

    def several(
        self, name: str, value: Any, check: Callable[[str, Any], _T], *, count: int, rule: str
    ) -> tuple[_T, ...]:
        """Return one value, or `count` of them, as that many. `rule` is what the error says that it must be."""
        items = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(items, tuple | list):
            items = [items] * count
        if len(items) != count:
            raise ValueError(self.complaint(name, value, rule))
        return tuple(check(name, item) for item in items)

    def shape(self, name: str, value: Any) -> tuple[int, ...]:
        if type(value) is tuple and {int}.issuperset(map(type, value)) and (not value or min(value) >= 0):
            return value  # A small `bprop` would otherwise spend a quarter of its time here.
        if not isinstance(value, tuple | list | np.ndarray):
            raise TypeError(self.complaint(name, value, "a tuple of integers"))
        return tuple(self.integer(f"an axis of {name}", size, least=0) for size in value)
