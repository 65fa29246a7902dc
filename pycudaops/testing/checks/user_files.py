"""Finds the declarations in a user's Python file."""

import importlib.util
import sys
import traceback
from pathlib import Path

from pycudaops.core.errors import Error
from pycudaops.extend import Declaration


def declarations_in(path: Path) -> list[Declaration]:
    """Run the file as a module that can import its neighbours, and return each `Declaration` at its top level."""
    path, name = path.absolute(), path.stem
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        # Python's cached bytecode can miss an edit that is made within a second and keeps the size.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        theirs = error.__traceback__ and error.__traceback__.tb_next
        raise Error(f"{path} could not be run:\n{''.join(traceback.format_exception(None, error, theirs))}") from error
    if found := [value for value in vars(module).values() if isinstance(value, Declaration)]:
        return found
    raise Error(f"{path} has no pycudaops.extend.Declaration. `pycudaops new` writes a file that shows one")
