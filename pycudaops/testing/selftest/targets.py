"""Finds declarations by the name of one of our layers, of a user's Python file, or of a module."""

import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from pycudaops.core.errors import Error
from pycudaops.extend import Declaration
from pycudaops.testing.declarations import all_declarations


class UnknownTarget(Error, ValueError):
    """A name is none of those."""


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _run_file(path: Path) -> ModuleType:
    """Run it as a module that can import its neighbours, by relative imports too if it is in a package."""
    root, packages = path.parent, list[str]()
    _add_to_path(root)
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    _add_to_path(root)
    name = ".".join([*packages, path.stem])
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Python's cached bytecode can miss an edit that is made within a second and keeps the size.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _load(target: str) -> ModuleType | None:
    if target.endswith(".py"):
        return _run_file(Path(target).absolute()) if os.path.isfile(target) else None
    if not all(map(str.isidentifier, target.split("."))):
        return None
    _add_to_path(Path.cwd())
    try:
        return importlib.import_module(target)
    except ModuleNotFoundError as error:
        if f"{target}.".startswith(f"{error.name}."):
            return None
        raise


def find_declarations(target: str) -> list[Declaration]:
    """Return that of one of our layers, or each one at the top level of a file or a module."""
    if target in (ours := all_declarations()):
        return [ours[target]]
    try:
        module = _load(target)
    except Exception as error:
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        text = "".join((*traceback.format_list(theirs), *traceback.format_exception_only(error)))
        raise Error(f"{target} could not be run:\n{text}") from error
    if module is None:
        raise UnknownTarget(f"{target!r} is not one of {', '.join(ours)}, nor a .py file or a module that exists")
    if found := [value for value in vars(module).values() if isinstance(value, Declaration)]:
        return found
    raise Error(f"{target} has no pycudaops.extend.Declaration. `pycudaops new` writes a file that shows one")
