"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, feature: str, more: str = "") -> Iterator[None]:
    """Put this around the imports of what an extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'Install the `{extra}` extra: run `pip install ".[{extra}]"` in a clone of pycudaops{more}'
        raise ModuleNotFoundError(f"{feature} needs {error.name}. {remedy}", name=error.name) from error
