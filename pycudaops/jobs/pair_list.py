"""Lists of pairs: UTF-8 lines of `A B OUTPUT`, between tabs, with paths relative to the list.

A list from a pipe is in no folder, so its paths are relative to the working one.
"""

import csv
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pycudaops.files.outputs import STANDARD_STREAM, is_stream, real_path_finder
from pycudaops.files.records import Claim
from pycudaops.files.refusals import unreadable
from pycudaops.jobs.matches import Output

_LONGEST_LINE = 16384


class ListedPair(NamedTuple):
    number: int  # of its line
    a: Path
    b: Path
    output: Output
    claim: Claim | None = None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    not_utf8 = ValueError(f"{path} is not UTF-8 text. Save it as UTF-8")
    try:
        with open(
            0 if (is_piped := path == STANDARD_STREAM) else path, encoding="utf-8-sig", closefd=not is_piped
        ) as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
                if "\0" in line:  # UTF-16 without a byte-order mark decodes, to this.
                    raise not_utf8
                yield number, line
    except UnicodeDecodeError:
        raise not_utf8 from None
    except OSError as error:
        raise unreadable(path, error.strerror) from None


def _parse(number: int, line: str, folder: Path) -> ListedPair:
    if len(line) > _LONGEST_LINE:
        raise ValueError(f"it has more than {_LONGEST_LINE} characters")
    # Spreadsheets put quotes around some names, and tabs after the last.
    names = [name.strip() for name in next(csv.reader([line.rstrip()], "excel-tab", skipinitialspace=True))]
    if len(names) != 3 or not all(names):
        raise ValueError(f"it is {line.strip()[:200]!r}, but must be A, B and OUTPUT, with one tab between each two")
    a, b, output = (folder / os.path.expanduser(name) for name in names)
    return ListedPair(number, a, b, Output.by_suffix(output))


def read(path: Path, warn: Callable[[str], None]) -> list[ListedPair]:
    """Return all the pairs, or raise `ValueError` about the first bad line."""
    folder, pairs, backslashed = Path.cwd() if is_stream(path) else path.absolute().parent, [], []
    real_path, written = real_path_finder(), dict[str, int]()
    for number, line in _lines(path):
        try:
            if line.strip():
                pairs.append(pair := _parse(number, line, folder))
                backslashed += [number] * ("\\" in line)
                if (first := written.setdefault(real_path(pair.output.path), number)) != number:
                    raise ValueError(f"{pair.output.path} is also the output of line {first}. Give each its own")
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not pairs:
        raise ValueError(f"{path} lists no pairs. Give lines of A, B and OUTPUT, with one tab between each two")
    if writer := written.get(real_path(Path("/dev/stdin") if path == STANDARD_STREAM else path)):
        raise ValueError(f"{path}, line {writer}: the output is this list. Choose another name for the output")
    for pair in pairs:
        for image in (pair.a, pair.b):
            if writer := written.get(real_path(image)):
                raise ValueError(
                    f"{path}, line {writer}: the output is {image}, an image of line {pair.number}. Rename it"
                )
    if backslashed:
        where = f"line {backslashed[0]}" + f" and {len(backslashed) - 1} more" * (len(backslashed) > 1)
        warn(f"{path}, {where}: a backslash is taken as part of a name. Write / between folders")
    return pairs
