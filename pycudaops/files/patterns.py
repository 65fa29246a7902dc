"""Names of outputs with placeholders, such as `flow/{a:06d}.flo`. Nothing in them is evaluated."""

import glob
import os
import re
from pathlib import Path
from string import Formatter

_NUMBER_FORMAT = re.compile(r"(0>|0)?\d{0,2}d?")


class Pattern:
    """`{a}` and `{b}` are the frames' numbers, and `{name}` is the stem of the first one's file."""

    def __init__(self, text: str) -> None:
        self.text, self.suffix = text, Path(text).suffix.lower()
        rule = "It may hold {a}, {b}, {a:06d} and the like, {name}, and {{ or }} for a brace"
        try:
            fields = [parts[1:] for parts in Formatter().parse(text) if parts[1] is not None]
        except ValueError:
            raise ValueError(f"{text} has a lone brace. {rule}") from None
        for name, form, conversion in fields:
            is_number = name in ("a", "b") and _NUMBER_FORMAT.fullmatch(form or "")
            if conversion or not (is_number or (name == "name" and not form)):
                raise ValueError(f"{text} has an unknown placeholder. {rule}")
        self.placeholders = {name for name, *_ in fields}

    def __str__(self) -> str:
        return self.text

    def fill(self, a: int, b: int, name: str) -> Path:
        return Path(self.text.format(a=a, b=b, name=name))

    def file_name(self, video_name: str | None) -> str:
        """Return the last part of the pattern, with a video's name filled in."""
        last = Path(self.text).name
        return last if video_name is None else last.replace("{name}", video_name)

    def existing_folders(self, video_name: str | None) -> list[str]:
        """Return the folders in which this pattern may have named files, for any frames."""
        wildcards = ""
        for text, field, _, _ in Formatter().parse(os.path.dirname(self.text) or "."):
            is_fixed = field == "name" and video_name is not None
            wildcards += glob.escape(text) + (glob.escape(video_name or "") if is_fixed else "*" if field else "")
        return glob.glob(wildcards + os.sep)
