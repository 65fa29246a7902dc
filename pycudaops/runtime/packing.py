"""Checks launches against their kernels' signatures, and packs their arguments as the driver takes them."""

import ctypes
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.errors import PlanError
from pycudaops.core.geometry import VECTOR_BYTES, round_up
from pycudaops.core.plan import Buffer, Launch, Limits, Scalar
from pycudaops.runtime.signature import CType, Signature

_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
_FLOAT_CODES = {2: "e", 4: "f", 8: "d"}
_MAX_ARGUMENT_BYTES = 4096


class _Hole(NamedTuple):
    """An argument that changes between calls: the value in `slot`, plus `shift`."""

    offset: int
    code: str
    slot: int
    shift: int = 0


def _code(ctype: CType) -> str:
    """Return the `struct` format of a number."""
    if ctype.kind == "float":
        return _FLOAT_CODES[ctype.size]
    return _INTEGER_CODES[ctype.size] if ctype.kind == "int" else _INTEGER_CODES[ctype.size].upper()


def _can_point_to(element: CType | None, buffer: Buffer) -> bool:
    """Bytes, vectors and structs may lie over anything, and unsigned integers over any elements of their size."""
    if element is None or element.size == 1 or element.kind not in ("int", "uint", "float", "bfloat"):
        return True
    return element.size == buffer.itemsize if element.kind == "uint" else str(element) == buffer.dtype.name


def _refusal(name: str, value: object, rule: str, kind: type[Exception] = TypeError) -> Exception:
    shown = "a NumPy array" if isinstance(value, np.ndarray) else value if isinstance(value, Buffer) else repr(value)
    return kind(f"argument {name} is {shown}, but must be {rule}")


def _require_names(what: str, given: Mapping[str, Any], expected: Sequence[str]) -> None:
    unknown, missing = [name for name in given if name not in expected], [n for n in expected if n not in given]
    if unknown or missing:
        causes = [f"has no {', '.join(unknown)}"] * bool(unknown) + [f"also needs {', '.join(missing)}"] * bool(missing)
        raise TypeError(f"{what} {', and '.join(causes)}. It takes {', '.join(expected) or 'nothing'}")


class Packer:
    """Lays out the arguments of one or more launches in one buffer."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._holes: list[_Hole] = []

    def add(self, signature: Signature, arguments: Sequence[Any]) -> tuple[int, int]:
        """Append the arguments of a launch, and return where they start and their size."""
        start, size = round_up(len(self.data), VECTOR_BYTES), 0
        for (name, ctype), value in zip(signature.parameters, arguments, strict=True):
            size = round_up(size, ctype.alignment) + ctype.size
            self.data += bytes(start + size - len(self.data))
            self._write(name, ctype, value, start + size - ctype.size)
        return start, size

    def _write(self, name: str, ctype: CType, value: Any, offset: int) -> None:
        if ctype.kind == "pointer":
            self._write_pointer(name, ctype, value, offset)
        elif ctype.kind == "struct":
            self._write_struct(name, ctype, value, offset)
        elif ctype.kind == "array":
            self._write_array(name, ctype, value, offset)
        elif isinstance(value, Scalar) and ctype.kind != "bfloat":
            self._holes.append(_Hole(offset, _code(ctype), value.slot))
        elif ctype.kind in ("float", "bfloat"):
            self._write_float(name, ctype, value, offset)
        else:
            self._write_integer(name, ctype, value, offset)

    def _write_pointer(self, name: str, ctype: CType, value: Any, offset: int) -> None:
        if value is None:
            return
        if not isinstance(value, Buffer):
            raise _refusal(name, value, "one of the plan's arrays, or None")
        if not _can_point_to(ctype.element, value):
            raise _refusal(name, value, f"an array of {ctype.element}")
        self._holes.append(_Hole(offset, "Q", value.slot, value.offset))

    def _write_float(self, name: str, ctype: CType, value: Any, offset: int) -> None:
        if not isinstance(value, float | Real):
            raise _refusal(name, value, f"a {8 * ctype.size}-bit float")
        if ctype.size == 2:
            import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)

            self.data[offset : offset + 2] = np.array(value, str(ctype)).tobytes()
        else:  # C rounds what is too large to an infinity, and `struct` would refuse it.
            number = (ctypes.c_float if ctype.size == 4 else ctypes.c_double)(float(value))
            self.data[offset : offset + ctype.size] = bytes(number)

    def _write_integer(self, name: str, ctype: CType, value: Any, offset: int) -> None:
        bits, word = 8 * ctype.size, ctype.kind == "word"
        if isinstance(value, np.ndarray) or not (hasattr(value, "__index__") or isinstance(value, np.bool_)):
            raise _refusal(name, value, f"{'a device array or ' * (word and bits == 64)}a {bits}-bit integer")
        number = int(value) if isinstance(value, np.bool_) else operator.index(value)
        least, end = 0 if ctype.kind == "uint" else -(1 << bits - 1), 1 << bits - (ctype.kind == "int")
        if not least <= number < end:
            raise _refusal(name, value, f"an integer that fits in {f'{bits} bits' if word else ctype}", ValueError)
        self.data[offset : offset + ctype.size] = (number % (1 << bits)).to_bytes(ctype.size, "little")

    def _write_array(self, name: str, ctype: CType, value: Any, offset: int) -> None:
        assert ctype.element
        step = ctype.element.size
        items = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(items, tuple | list) or len(items) * step != ctype.size:
            raise _refusal(name, value, f"a sequence of {ctype.size // step}")
        for i, item in enumerate(items):
            self._write(f"{name}[{i}]", ctype.element, item, offset + i * step)

    def _write_struct(self, name: str, ctype: CType, value: Any, offset: int) -> None:
        if not ctype.fields:
            raw = value.tobytes() if isinstance(value, np.generic) else value
            if not isinstance(raw, bytes) or len(raw) != ctype.size:
                raise _refusal(name, value, f"{ctype.size} bytes, as a NumPy scalar, a record or `bytes`")
            self.data[offset : offset + ctype.size] = raw
            return
        if isinstance(value, np.void) and value.dtype.names:
            fields = dict(zip(value.dtype.names, value.item(), strict=True))
        elif not isinstance(fields := value._asdict() if hasattr(value, "_asdict") else value, Mapping):
            raise _refusal(name, value, f"a struct: a dict of {', '.join(ctype.fields)}")
        if fields.keys() != ctype.fields.keys():
            _require_names(f"the struct {name}", fields, list(ctype.fields))
        for field, (place, member) in ctype.fields.items():
            self._write(f"{name}.{field}", member, fields[field], offset + place)

    def filler(self, buffer: Any) -> Callable[[tuple[Any, ...]], object]:
        """Return a function that writes the arguments to `buffer`, given the values of a call. Every call runs it."""
        buffer[: len(self.data)] = self.data
        if not self._holes:
            return lambda values: buffer  # This keeps the buffer, into which launches point.

        # One `pack_into` writes all: the holes, and the constant stretches between them.
        layout, items, end = "=", list[bytes | _Hole](), 0
        for hole in sorted(self._holes):
            if hole.offset > end:
                layout += f"{hole.offset - end}s"
                items.append(bytes(self.data[end : hole.offset]))
            layout, end = layout + hole.code, hole.offset + struct.calcsize(f"={hole.code}")
            items.append(hole)
        constants = tuple(dict.fromkeys(item for item in items if isinstance(item, bytes)))
        shifted = list(dict.fromkeys((hole.slot, hole.shift) for hole in self._holes if hole.shift))
        places = {item: i for i, item in enumerate((*constants, *shifted))}

        def position(item: bytes | _Hole) -> int:
            """Count in (constants, shifted addresses, values). The scratch space's slot counts from the end."""
            if isinstance(item, bytes):
                return places[item]
            return places[item.slot, item.shift] if item.shift else item.slot + len(places) * (item.slot >= 0)

        pack_into, positions = struct.Struct(layout).pack_into, list(map(position, items))
        pick = operator.itemgetter(*positions) if len(items) > 1 else lambda given: (given[positions[0]],)
        if not shifted:
            return lambda values: pack_into(buffer, 0, *pick(constants + values))
        return lambda values: pack_into(
            buffer, 0, *pick((*constants, *[values[slot] + shift for slot, shift in shifted], *values))
        )


class Compiled(NamedTuple):
    """What a launch must fit."""

    signature: Signature
    max_threads: int  # in a block. On a card, the kernel's registers also limit it.
    static_shared_bytes: int


def find_signature(signatures: Mapping[str, Signature], launch: Launch) -> Signature:
    if launch.kernel not in signatures:
        raise PlanError(launch.complaint(f'there is no such kernel. Its extern "C" kernels are {sorted(signatures)}'))
    return signatures[launch.kernel]


def pack_launch(packer: Packer, launch: Launch, kernel: Compiled, limits: Limits) -> tuple[int, int]:
    """Add `launch` to `packer`, or raise `PlanError` if the driver would refuse it or the kernel misread it."""
    try:
        if (threads := prod(launch.block)) > kernel.max_threads:
            raise ValueError(f"a block has {threads} threads, but this kernel's limit is {kernel.max_threads}")
        if (shared := launch.shared_bytes + kernel.static_shared_bytes) > limits.shared_bytes:
            raise ValueError(f"a block has {shared} bytes of shared memory, but the limit is {limits.shared_bytes}")
        names = [name for name, _ in kernel.signature.parameters]
        # A trailing underscore lets a plan give an argument whose name Python or `launch` has taken.
        given = {name if name in names else name.removesuffix("_"): v for name, v in launch.arguments.items()}
        _require_names("the kernel", given, names)
        start, size = packer.add(kernel.signature, [given[name] for name in names])
        if size > _MAX_ARGUMENT_BYTES:
            raise ValueError(f"its arguments take {size} bytes, but the limit is {_MAX_ARGUMENT_BYTES}")
    except (TypeError, ValueError) as error:
        raise PlanError(launch.complaint(error)) from None
    return start, size
