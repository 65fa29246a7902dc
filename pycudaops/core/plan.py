"""Launch plans: what to run for one call, as plain data that the GPU and the host emulator both execute."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from numbers import Integral
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from pycudaops.core.elements import DType, Shape
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.core.source import Source
from pycudaops.core.spec import ArraySpec

Dim3 = tuple[int, int, int]

# Every card since sm_30 has these.
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024

SCRATCH = -1
"""The slot of the scratch space, whose address is the last of a call's values."""

SCRATCH_ALIGNMENT = 256
"""Each array in the scratch space starts at a multiple of this many bytes, as the driver's allocations do."""


class Limits(NamedTuple):
    """What differs between cards."""

    multiprocessors: int
    shared_bytes: int  # for one block
    architecture: int  # such as 90 for sm_90
    guard_bytes: int = 0  # The self-test asks for this gap round each scratch array, and then none shares memory.


@dataclass(frozen=True, init=False)
class Buffer(ArraySpec):
    """A C-contiguous array in a plan. Its address is known only when the plan runs."""

    slot: int  # which of the call's arrays it lies in, or SCRATCH
    offset: int  # in bytes from the start of that
    alignment: int  # of its address in bytes, up to 16

    def __init__(
        self, spec: ArraySpec, slot: int, offset: int = 0, alignment: int = VECTOR_BYTES, name: str = ""
    ) -> None:
        fields = self.__dict__
        fields["shape"], fields["dtype"], fields["name"] = spec.shape, spec.dtype, name or spec.name
        fields["slot"], fields["offset"], fields["alignment"] = slot, offset, alignment

    def __getitem__(self, rows: int | slice) -> "Buffer":
        """Return a range of the first axis, or one item of it."""
        if not isinstance(rows, slice):
            first = range(self.shape[0])[rows]
            one = self[first : first + 1]
            return Buffer(ArraySpec(self.shape[1:], self.dtype, self.name), one.slot, one.offset, one.alignment)
        start, stop, step = rows.indices(self.shape[0])
        if step != 1:
            raise ValueError(f"a slice of {self.name} has step {step}, but must be contiguous")
        skipped = start * prod(self.shape[1:]) * self.itemsize
        spec = ArraySpec((max(stop - start, 0), *self.shape[1:]), self.dtype, self.name)
        return Buffer(spec, self.slot, self.offset + skipped, gcd(self.alignment, skipped))

    def view(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> "Buffer":
        """Return the same memory, or the start of it, with another shape or type."""
        spec = ArraySpec(shape, self.dtype if dtype is None else dtype, self.name)
        if spec.nbytes > self.nbytes or spec.itemsize > self.alignment:
            raise ValueError(
                f"a view of {self} is {describe_array(spec.shape, spec.dtype)}, but must fit and be aligned"
            )
        return Buffer(spec, self.slot, self.offset, self.alignment)

    def __str__(self) -> str:
        return f"{self.name} ({describe_array(self.shape, self.dtype)})"


def describe_array(shape: Shape, dtype: DType) -> str:
    return f"{dtype}{list(shape)}"


@dataclass(frozen=True)
class Scalar:
    """A number that is given with each call."""

    name: str
    slot: int


@dataclass(frozen=True)
class Computed:
    """An argument that the host works out from a call's `scalars`, such as a filter's taps from its sigma."""

    function: Callable[..., Any]
    scalars: tuple[Scalar, ...]

    def then(self, step: Callable[[Any], Any]) -> "Computed":
        return Computed(lambda *values: step(self.function(*values)), self.scalars)


class Constants(dict[str, float]):
    """A struct's fields, which nobody changes. It is packed once for all the plans that give it."""

    __hash__ = object.__hash__  # type: ignore[assignment]


def as_dim3(name: str, value: Any, most: Dim3 = MAX_GRID) -> Dim3:
    """Return a grid or a block, given as one to three integers, with all three axes."""
    if type(value) is int and 0 < value <= most[0]:
        return value, 1, 1
    sizes = value if isinstance(value, tuple | Sequence) else (value,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int | Integral) and int(size) > 0 for size in sizes):
        raise ValueError(f"{name} is {value!r}, but must be one to three positive integers")
    x, y, z, *_ = *map(int, sizes), 1, 1
    if x > most[0] or y > most[1] or z > most[2]:
        raise ValueError(f"{name} is {value!r}, but must be within the card's limits, {most}")
    return x, y, z


class Launch(NamedTuple):
    source: Source
    kernel: str
    grid: Dim3
    block: Dim3
    shared_bytes: int  # dynamic
    arguments: Mapping[str, Any]  # by the kernel's names for them
    origin: tuple[str, int]  # the file and line of Python that asked for it

    def __str__(self) -> str:
        return f"{self.kernel}<<<{self.grid}, {self.block}, {self.shared_bytes}>>> from {self.source}"

    def complaint(self, cause: object) -> str:
        return f"{self.origin[0]}, line {self.origin[1]}, launches {self.kernel} from {self.source.path}: {cause}"


class Plan(NamedTuple):
    """The launches of one call, in order.

    A call's values are the addresses of its arrays, then its scalars, and then the address of any scratch space.
    """

    launches: tuple[Launch, ...]
    scratch_bytes: int = 0
    arrays: Sequence[Buffer] = ()  # all the memory that it may touch: the call's arrays, and those in scratch space

    def __str__(self) -> str:
        return "\n".join(map(str, self.launches))
