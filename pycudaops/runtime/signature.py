"""Kernel signatures, as the compiler reports them, and the checking of arguments against them."""

import operator
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

_INTEGER_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
_FLOAT_CODES = {4: "f", 8: "d"}


class Parameter(NamedTuple):
    kind: str  # "integer" (pointers too), "float" or "struct" (__half too)
    size: int
    alignment: int

    @property
    def code(self) -> str:
        if self.kind == "struct":
            return f"{self.size}s"
        return (_FLOAT_CODES if self.kind == "float" else _INTEGER_CODES)[self.size]

    def convert(self, value: Any) -> int | float | bytes:
        """Return `value` as `code` packs it. The error's text is the rule that it breaks."""
        if self.kind == "float":
            if not isinstance(value, Real):
                raise TypeError(f"a {8 * self.size}-bit float")
            return float(value)
        if self.kind == "struct":
            if not isinstance(value, bytes | np.generic) or len(raw := _bytes_of(value)) != self.size:
                raise TypeError(f"{self.size} bytes, as a NumPy scalar, a record or `bytes`")
            return raw
        bits = 8 * self.size
        if isinstance(value, np.ndarray) or not hasattr(value, "__index__"):
            raise TypeError("a device array or a 64-bit integer" if bits == 64 else f"a {bits}-bit integer")
        number = operator.index(value)
        if not -(1 << bits - 1) <= number < 1 << bits:
            raise ValueError(f"an integer that fits in {bits} bits")
        return number % (1 << bits)


def _bytes_of(value: bytes | np.generic) -> bytes:
    return value if isinstance(value, bytes) else value.tobytes()


class Signature(NamedTuple):
    kernel: str
    parameters: tuple[Parameter, ...]

    @property
    def format(self) -> str:
        """The `struct` format of the arguments. Padding is spelt out, since `s` fields are not aligned."""
        text, offset = "", 0
        for parameter in self.parameters:
            padding = -offset % parameter.alignment
            text += "x" * padding + parameter.code
            offset += padding + parameter.size
        return text

    def convert(self, arguments: Sequence[Any]) -> list[int | float | bytes]:
        if len(arguments) != len(self.parameters):
            raise TypeError(f"{self.kernel} takes {len(self.parameters)} arguments, but got {len(arguments)}")
        converted = []
        for position, (parameter, value) in enumerate(zip(self.parameters, arguments, strict=True), 1):
            try:
                converted.append(parameter.convert(value))
            except (TypeError, ValueError) as rule:
                shown = "a NumPy array" if isinstance(value, np.ndarray) else repr(value)
                raise type(rule)(f"{self.kernel}: argument {position} is {shown}, but must be {rule}") from None
        return converted


def _parse_parameter(text: str) -> Parameter:
    if array := re.search(r"\.align (\d+) \.b8 \S+\[(\d+)\]", text):
        return Parameter("struct", int(array[2]), int(array[1]))
    letter, bits = re.findall(r"\.([usbf])(\d+)\b", text)[0]
    return Parameter("float" if letter == "f" else "integer", int(bits) // 8, int(bits) // 8)


def parse_signatures(ptx: str) -> dict[str, Signature]:
    """Return the signature of every kernel in `ptx`, where typedefs, macros and templates are already resolved."""
    return {
        name: Signature(name, tuple(_parse_parameter(text) for text in parameters.split(",") if text.strip()))
        for name, parameters in re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", ptx)
    }
