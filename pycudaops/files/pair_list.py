"""Lists of pairs: UTF-8 lines of `A B OUTPUT`, between tabs, with paths relative to the list."""

import csv
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pycudaops.files.matches import Output

_LONGEST_LINE = 16384


class Pair(NamedTuple):
    line: int
    a: Path
    b: Path
    output: Output

    @property
    def is_done(self) -> bool:
        return os.path.isfile(self.output.path)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    not_utf8 = ValueError(f"{path} is not UTF-8 text. Save it as UTF-8")
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
                if "\0" in line:  # UTF-16 without a byte-order mark decodes, to this.
                    raise not_utf8
                yield number, line
    except UnicodeDecodeError:
        raise not_utf8 from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror}). Check its name and permissions") from None


def _parse(number: int, line: str, folder: Path) -> Pair:
    if len(line) > _LONGEST_LINE:
        raise ValueError(f"it has more than {_LONGEST_LINE} characters")
    # Spreadsheets put quotes around some names, and tabs after the last.
    names = [name.strip() for name in next(csv.reader([line.rstrip()], "excel-tab", skipinitialspace=True))]
    if len(names) != 3 or not all(names):
        raise ValueError(f"it is {line.strip()[:200]!r}, but must be A, B and OUTPUT, with one tab between each two")
    a, b, output = (folder / name for name in names)
    return Pair(number, a, b, Output.by_suffix(output))


def read(path: Path) -> list[Pair]:
    """Return all the pairs, or raise `ValueError` about the first bad line."""
    folder, pairs = path.absolute().parent, []
    written: dict[str, int] = {}
    for number, line in _lines(path):
        try:
            if line.strip():
                pairs.append(pair := _parse(number, line, folder))
                if (first := written.setdefault(os.path.realpath(pair.output.path), number)) != number:
                    raise ValueError(f"{pair.output.path} is also the output of line {first}. Give each its own")
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not pairs:
        raise ValueError(f"{path} lists no pairs. Give lines of A, B and OUTPUT, with one tab between each two")
    for pair in pairs:
        for image in (pair.a, pair.b):
            if writer := written.get(os.path.realpath(image)):
                raise ValueError(
                    f"{path}, line {writer}: the output is {image}, an image of line {pair.line}. Rename it"
                )
    return pairs
