"""The least card that the layers need, and older cards that a newer one can stand in for."""

from pycudaops.core.errors import UnavailableError
from pycudaops.core.plan import Limits

LEAST_ARCHITECTURE = 70


OLDER_CARDS = {
    "V100": Limits(multiprocessors=80, shared_bytes=96 * 1024, architecture=70),
    "T4": Limits(multiprocessors=40, shared_bytes=64 * 1024, architecture=75),
    "RTX3090": Limits(multiprocessors=82, shared_bytes=99 * 1024, architecture=86),
}

imitated: Limits | None = None
"""Set this before CUDA is first used. Plans are then that card's, and kernels are compiled to its PTX."""


def as_imitated(real: Limits) -> Limits:
    if not imitated:
        return real
    if imitated.architecture > real.architecture or imitated.shared_bytes > real.shared_bytes:
        raise UnavailableError(f"this card is sm_{real.architecture}, which cannot act as sm_{imitated.architecture}")
    return imitated


def require_supported(architecture: int) -> None:
    if architecture < LEAST_ARCHITECTURE:
        raise UnavailableError(f"this card is sm_{architecture}, but the least is a V100 (sm_{LEAST_ARCHITECTURE})")
