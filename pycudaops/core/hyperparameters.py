"""One rule for the `repr`, the pickle and the immutability of layers, matchers and PyTorch modules."""

import inspect
import pickle
from functools import cache
from typing import Any


def defining_class(kind: type) -> Any:
    """Return the least derived class with a constructor, beyond our bases. Subclasses may take other arguments."""
    ours = [base for base in kind.__mro__ if issubclass(base, Hyperparameters)]
    constructed = [base for base in ours if "__init__" in vars(base) and not vars(base).get("_is_base")]
    return constructed[-1] if constructed else ours[-2]


@cache
def _parameter_names(kind: type) -> tuple[str, ...]:
    return tuple(inspect.signature(defining_class(kind).__init__).parameters)[1:]


def hyperparameters_of(instance: "Hyperparameters") -> dict[str, Any]:
    try:
        return {name: getattr(instance, name) for name in instance._hyperparameter_names()}
    except AttributeError as error:
        raise TypeError(
            f"{type(instance).__name__}: the constructor must keep its argument in self.{error.name}"
        ) from None


def _can_be_pickled(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return False
    return True


class Hyperparameters:
    """A subclass keeps each argument of its constructor in an attribute of the same name, which is set only once.

    Its pickle holds those, and opening one calls the constructor again, so all else may change between releases.
    """

    @classmethod
    def _hyperparameter_names(cls) -> tuple[str, ...]:
        kind: type = cls
        return _parameter_names(kind)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            self._refuse_change(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_change(name)
        super().__delattr__(name)

    def _refuse_change(self, name: str) -> None:
        if name in self._hyperparameter_names():
            raise AttributeError(f"{type(self).__name__}: {name} cannot be changed. Make a new {type(self).__name__}")

    def _describe_hyperparameters(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in hyperparameters_of(self).items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._describe_hyperparameters()})"

    def __getstate__(self) -> dict[str, Any]:
        state, kind = hyperparameters_of(self), type(self)
        if kind is not defining_class(kind):
            # A further subclass's constructor is not called again, so what it added is stored as it is.
            plain = object.__new__(kind)
            plain.__setstate__(state)
            added = (name for name in vars(self) if name not in vars(plain))
            state |= {name: vars(self)[name] for name in added if _can_be_pickled(vars(self)[name])}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind: type = type(self)
        names = self._hyperparameter_names()
        defining_class(kind).__init__(self, **{name: value for name, value in state.items() if name in names})
        vars(self).update((name, value) for name, value in state.items() if name not in names)
