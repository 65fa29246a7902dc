"""Settings in the environment."""

import os


def megabytes(variable: str, default_bytes: int) -> int:
    """Return in bytes a limit that `variable` gives in MB."""
    if not (text := os.environ.get(variable, "").strip()):
        return default_bytes
    if not text.isdecimal():
        raise ValueError(f"{variable} is {text!r}, but must be a whole number of megabytes")
    return int(text) * 10**6
