"""Edited copies of a source's own files, which include each other as the originals do."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pycudaops.core.source import Source

_ABSOLUTE_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<](?=/)', re.MULTILINE)


@contextmanager
def mirror_of(source: Source, text: str, edit: Callable[[str], str]) -> Iterator[tuple[str, list[Path]]]:
    """Yield what to compile in place of `text`, and the folders to search. Errors still name the original files."""
    with tempfile.TemporaryDirectory() as root:

        def mirrored(path: Path) -> Path:
            return Path(root + os.path.abspath(path))

        def edited(text: str) -> str:
            return edit(_ABSOLUTE_INCLUDE.sub(lambda found: found[0] + root, text))

        for folder in source.searched:
            mirrored(folder).mkdir(parents=True, exist_ok=True)
        for path in filter(Path.is_file, source.files().stamps):
            # Each folder that a path passes through must be there, even one that `..` leaves again.
            for folder in path.parents:
                mirrored(folder).mkdir(parents=True, exist_ok=True)
            content = edited(path.read_text("utf-8-sig", "surrogateescape"))
            mirrored(path).write_text(f'#line 1 "{path}"\n{content}', "utf-8", "surrogateescape")
        # A header that only a macro names has no copy, so it is found where it really is.
        yield edited(text), [*map(mirrored, source.searched), source.path.parent, *source.searched]
