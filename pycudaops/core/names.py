"""The names that follow from a layer's class: of its files, and of its PyTorch operators."""

import re


def snake_case(name: str) -> str:
    """Return `GaussianPool` as `gaussian_pool`, in ASCII."""
    return re.sub(r"[^a-z0-9_]", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower())
