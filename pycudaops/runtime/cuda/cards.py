"""The least card that the layers need, and older cards that a newer one can stand in for."""

from typing import NamedTuple

from pycudaops.core.errors import UnavailableError
from pycudaops.core.plan import Limits

LEAST_ARCHITECTURE = 70


class Card(NamedTuple):
    architecture: int
    limits: Limits


OLDER_CARDS = {
    "V100": Card(70, Limits(multiprocessors=80, shared_bytes=96 * 1024)),
    "T4": Card(75, Limits(multiprocessors=40, shared_bytes=64 * 1024)),
    "RTX3090": Card(86, Limits(multiprocessors=82, shared_bytes=99 * 1024)),
}

imitated: Card | None = None
"""Set this before CUDA is first used. Plans are then that card's, and kernels are compiled to its PTX."""


def as_imitated(real: Card) -> Card:
    if not imitated:
        return real
    if imitated.architecture > real.architecture or imitated.limits.shared_bytes > real.limits.shared_bytes:
        raise UnavailableError(f"this card is sm_{real.architecture}, which cannot act as sm_{imitated.architecture}")
    return imitated


def require_supported(architecture: int) -> None:
    if architecture < LEAST_ARCHITECTURE:
        raise UnavailableError(f"this card is sm_{architecture}, but the least is a V100 (sm_{LEAST_ARCHITECTURE})")
