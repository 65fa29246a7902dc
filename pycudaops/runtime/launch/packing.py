"""Checks launches against their kernels' signatures, and packs their arguments as the driver takes them."""

import ctypes
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import DType
from pycudaops.core.errors import PlanError
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.core.picking import picker
from pycudaops.core.plan import Buffer, Computed, Constants, Launch, Limits, Scalar
from pycudaops.runtime.compile.signature import CType, Signature

_MAX_ARGUMENT_BYTES = 4096
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)

_Hole = tuple[int, str, int, int]
"""An argument that changes between calls: its offset and `struct` format, a value's slot, and what is added to that."""


Run = tuple[Callable[..., None], int, Callable[[tuple[Any, ...]], Sequence[Any]]]
"""Adjacent holes as `(write, offset, pick)`, which `write(data, offset, *pick(values))` fills."""


@lru_cache(maxsize=1024)
def can_point_to(element: CType | None, dtype: DType) -> bool:
    """Void, bytes and structs may lie over anything, and unsigned integers over any elements of their size."""
    if element is None or element.size == 1 or element.kind not in ("int", "uint", "float", "bfloat"):
        return True
    if element.kind == "uint":
        return element.size == dtype.itemsize
    return dtype.isnative and str(element) == (f"float{4 * dtype.itemsize}" if dtype.kind == "c" else dtype.name)


@lru_cache(maxsize=1024)
def _has_layout(ctype: CType, dtype: DType, shape: tuple[int, ...] = ()) -> bool:
    """Whether NumPy's bytes for `dtype` and `shape` are already those of `ctype`."""
    if shape:
        element = ctype.element if ctype.kind == "array" else None
        return bool(element and shape[0] * element.size == ctype.size and _has_layout(element, dtype, shape[1:]))
    if not dtype.fields:
        return dtype.isnative and str(ctype) == dtype.name
    return (dtype.itemsize, dtype.fields.keys()) == (ctype.size, ctype.fields.keys()) and all(
        dtype.fields[name][1] == offset and _has_layout(member, dtype[name])
        for name, (offset, member) in ctype.fields.items()
    )


def _refusal(name: str, value: object, rule: str, kind: type[Exception] = TypeError) -> Exception:
    shown = "a NumPy array" if isinstance(value, np.ndarray) else value if isinstance(value, Buffer) else repr(value)
    return kind(f"argument {name} is {shown}, but must be {rule}")


def _require_names(what: str, given: Mapping[str, Any], expected: Sequence[str]) -> None:
    unknown, missing = [name for name in given if name not in expected], [n for n in expected if n not in given]
    if unknown or missing:
        causes = [f"has no {', '.join(unknown)}"] * bool(unknown) + [f"also needs {', '.join(missing)}"] * bool(missing)
        raise TypeError(f"{what} {', and '.join(causes)}. It takes {', '.join(expected) or 'nothing'}")


class Packer:
    """Lays out the arguments of one or more launches in `data`. Those that each call gives are left as holes."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._holes: list[_Hole] = []
        self._computed: list[Run] = []

    def add(self, signature: Signature, arguments: Sequence[Any]) -> int:
        """Append the arguments of a launch, and return where they start."""
        start = len(self.data) + -len(self.data) % VECTOR_BYTES
        data = self.data
        data += bytes(start + signature.size - len(data))
        for (name, ctype), offset, value in zip(signature.parameters, signature.offsets, arguments):  # noqa: B905
            # Each new shape passes all its arguments through here, and most are sizes or do not change with them.
            if type(value) is int and value in ctype.integers:
                struct.pack_into(ctype.format, data, start + offset, value)
            elif type(value) is Constants:
                data[start + offset : start + offset + ctype.size] = _packed(name, ctype, value)
            else:
                self._write(name, ctype, value, start + offset)
        return start

    def _write(self, name: str, ctype: CType, value: Any, offset: int) -> None:
        kind, given = ctype.kind, type(value)
        if (given is int and value in ctype.integers) or (given is float and abs(value) < ctype.float_limit):
            struct.pack_into(ctype.format, self.data, offset, value)
        elif kind == "pointer":
            if isinstance(value, Buffer):
                if not can_point_to(ctype.element, value.dtype):
                    raise _refusal(name, value, f"an array of {ctype.element}")
                self._holes.append((offset, "=Q", value.slot, value.offset))
            elif value is not None:
                raise _refusal(name, value, "one of the plan's arrays, or None")
        elif given is Scalar and (ctype.format or (kind == "struct" and not ctype.fields)):
            self._holes.append((offset, ctype.format or f"={ctype.size}s", value.slot, 0))
        elif given is Computed:
            slots = [scalar.slot for scalar in value.scalars]
            self._computed.append((_writer_of(name, ctype, value.function), offset, picker(slots)))
        elif (
            kind in ("struct", "array")
            and given in (np.void, np.ndarray)
            and _has_layout(ctype, value.dtype, value.shape)
        ):
            self.data[offset : offset + ctype.size] = value.tobytes()
        elif kind == "struct":
            self._write_struct(name, ctype, value, offset)
        elif kind == "array":
            self._write_array(name, ctype, value, offset)
        elif kind in ("float", "bfloat"):
            self._write_float(name, ctype, value, offset)
        else:
            self._write_integer(name, ctype, value, offset)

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
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":  # A filter's many taps.
            for dtype in _FLOATS:
                if _has_layout(ctype, dtype, value.shape):
                    with np.errstate(over="ignore"):
                        self.data[offset : offset + ctype.size] = value.astype(dtype).tobytes()
                    return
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

    def runs(self) -> tuple[Run, ...]:
        """Return what writes a call's own values into `data`, once all the launches have been added."""
        groups, end = list[tuple[_Hole, ...]](), -1
        for hole in sorted(self._holes):
            groups.append((*groups.pop(), hole) if hole[0] == end else (hole,))
            end = hole[0] + struct.calcsize(hole[1])
        return *map(_run, groups), *self._computed


@lru_cache(maxsize=1024)
def _packed(name: str, ctype: CType, value: Constants) -> bytes:
    (packer := Packer()).data += bytes(ctype.size)
    packer._write(name, ctype, value, 0)
    return bytes(packer.data)


def _writer_of(name: str, ctype: CType, function: Callable[..., Any]) -> Callable[..., None]:
    """Return the `write` of a run that packs `function` of a call's scalars, unless the last call had the same ones."""
    packer, last = Packer(), None

    def write(data: bytearray, offset: int, *scalars: Any) -> None:
        nonlocal last
        if scalars != last:
            packer.data, last = data, None
            packer._write(name, ctype, function(*scalars), offset)
            last = scalars

    return write


@lru_cache(maxsize=1024)
def _run(holes: tuple[_Hole, ...]) -> Run:
    """Plans that differ only in their sizes share these."""
    offsets, codes, slots, shifts = zip(*holes, strict=True)
    places = list(zip(slots, shifts, strict=True))

    def pick(values: tuple[Any, ...]) -> Sequence[Any]:
        return [values[slot] + shift if shift else values[slot] for slot, shift in places]

    layout = struct.Struct("=" + "".join(code[1:] for code in codes))
    return layout.pack_into, offsets[0], pick if any(shifts) else picker(slots)


class Compiled(NamedTuple):
    """What a launch must fit."""

    signature: Signature
    max_threads: int  # in a block. On a card, the kernel's registers also limit it.
    static_shared_bytes: int


def find_signature(signatures: Mapping[str, Signature], launch: Launch) -> Signature:
    if launch.kernel not in signatures:
        raise PlanError(launch.complaint(f'there is no such kernel. Its extern "C" kernels are {sorted(signatures)}'))
    return signatures[launch.kernel]


def pack_launch(packer: Packer, launch: Launch, kernel: Compiled, limits: Limits) -> int:
    """Add `launch` to `packer`, or raise `PlanError` if the driver would refuse it or the kernel misread it."""
    signature, (x, y, z), given = kernel.signature, launch.block, launch.arguments
    try:
        if x * y * z > kernel.max_threads:
            raise ValueError(f"a block has {x * y * z} threads, but this kernel's limit is {kernel.max_threads}")
        if (shared := launch.shared_bytes + kernel.static_shared_bytes) > limits.shared_bytes:
            raise ValueError(f"a block has {shared} bytes of shared memory, but the limit is {limits.shared_bytes}")
        if signature.size > _MAX_ARGUMENT_BYTES:
            raise ValueError(f"its arguments take {signature.size} bytes, but the limit is {_MAX_ARGUMENT_BYTES}")
        return packer.add(signature, [given[key] for key in _keys_in_order(signature, tuple(given))])
    except (TypeError, ValueError) as error:
        raise PlanError(launch.complaint(error)) from None


@lru_cache(maxsize=1024)
def _keys_in_order(signature: Signature, keys: tuple[str, ...]) -> list[str]:
    """A trailing underscore lets a plan give an argument whose name Python or `launch` has taken."""
    names = [name for name, _ in signature.parameters]
    by_name = {key if key in names else key.removesuffix("_"): key for key in keys}
    _require_names("the kernel", by_name, names)
    return [by_name[name] for name in names]
