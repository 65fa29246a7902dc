"""Why an input file cannot be read."""

import re
from pathlib import Path

from pycudaops.images.pictures import MAX_PIXELS

RAW = "a camera's raw file"

_MOST_SAMPLES = 4 * MAX_PIXELS

# By how their files begin.
_OTHER_FORMATS = {
    RAW: rb"II\*\0.{4}CR\x02\0|IIR[OS]|MMOR|IIU\0|FUJIFILM|.{4}ftypcrx",
    "a HEIC image": rb".{4}ftyp(he[ivms][cxms]|m[is]f1(?!.{4,20}avi[fs]))",
    "a video": rb".{4}ftyp(isom|mp4|qt|M4V|3gp)|\x1aE\xdf\xa3|RIFF.{4}AVI",
    "a colour PFM": rb"PF\s",
    "a PAM image": rb"P7\s",
    "a JPEG XL image": rb"\xff\x0a|.{4}JXL ",
    "a Radiance HDR image": rb"#\?(RADIANCE|RGBE)",
    "a Photoshop document": rb"8BPS",
    "a FITS file": rb"SIMPLE  =",
    "a DICOM file": rb".{128}DICM",
    "a PDF": rb"%PDF",
    "an SVG drawing": rb"\s*(<\?xml.*)?<svg",
    "a NumPy array": rb"\x93NUMPY",
}


class UnreadableFormat(Exception):
    """Its text says what the file is."""


class NotOneImage(Exception):
    """Its text says what the file is, with its number of pages or frames."""


class TooLarge(Exception):
    pass


def unreadable(path: Path | str, reason: str | None) -> ValueError:
    return ValueError(f"{path} cannot be read ({reason}). Check its name and permissions")


def undecodable(path: Path | str, error: Exception, verdict: str) -> ValueError:
    """`verdict` says what is wrong with the file, unless it was the system that refused to read it."""
    if reason := getattr(error, "strerror", None):
        return unreadable(path, reason)
    return ValueError(f"{path} {verdict} ({error}). Save or copy it again")


def refuse_other_formats(start: bytes) -> None:
    for name, pattern in _OTHER_FORMATS.items():
        if re.match(pattern, start, re.DOTALL):
            raise UnreadableFormat(name)


def require_size(width: int, height: int, bands: int = 1) -> None:
    """Call it before any pixel is decoded."""
    if width * height > MAX_PIXELS or width * height * bands > _MOST_SAMPLES:
        raise TooLarge
