"""Kernel signatures, as a compiler reports them."""

import json
import re
from typing import Any

from pycudaops.core.geometry import round_up
from pycudaops.core.plan import MAX_THREADS

# For `struct`, by size.
_FORMATS = {
    "int": {1: "=b", 2: "=h", 4: "=i", 8: "=q"},
    "uint": {1: "=B", 2: "=H", 4: "=I", 8: "=Q"},
    "word": {1: "=b", 2: "=h", 4: "=i", 8: "=q"},
    "float": {2: "=e", 4: "=f", 8: "=d"},
}


class CType:
    """`kind` is "int", "uint", "float", "bfloat", "pointer", "array" or "struct".

    PTX says less: there "word" stands for any integer or pointer, and a struct or a `__half` has no fields.
    """

    def __init__(self, kind: str, size: int, alignment: int, element: Any, fields: dict[str, Any]) -> None:
        self.kind, self.size, self.alignment = kind, size, alignment
        self.element: CType | None = element and CType(*element)  # of a pointer or an array, unless that is void
        self.fields = {name: (int(offset), CType(*described)) for name, (offset, described) in fields.items()}
        self.format = _FORMATS.get(kind, {}).get(size, "")
        count = 256**size if self.format and kind != "float" else 0
        self.integers = range(count) if kind == "uint" else range(-count // 2, count // 2)  # those that `format` takes
        self.float_limit = 1e38 if kind == "float" and size > 2 else 0  # It takes any float of less magnitude.

    def __str__(self) -> str:
        return f"{self.kind}{8 * self.size}"


class Signature:
    def __init__(self, max_threads: int, parameters: list[Any]) -> None:
        self.max_threads = max_threads  # in a block, by the kernel's `__launch_bounds__`
        self.parameters = [(str(name), CType(*described)) for name, described in parameters]
        self.offsets, self.size = list[int](), 0
        for _, ctype in self.parameters:
            self.offsets.append(round_up(self.size, ctype.alignment))
            self.size = self.offsets[-1] + ctype.size


def load_signatures(text: str) -> dict[str, Signature]:
    return {kernel: Signature(*described) for kernel, described in json.loads(text).items()}


def _ptx_type(declaration: str) -> tuple[Any, ...]:
    """Return the arguments of `CType`."""
    if array := re.search(r"\.align (\d+) \.b8 \S+\[(\d+)\]", declaration):
        return "struct", int(array[2]), int(array[1]), None, {}
    letter, bits = re.findall(r"\.([usbf])(\d+)\b", declaration)[0]
    return "float" if letter == "f" else "word", int(bits) // 8, int(bits) // 8, None, {}


def signatures_in_ptx(ptx: str, reflected: str) -> str:
    """Return the JSON for every kernel in `ptx`, C++ ones too. Parameters have no names there, so they are numbered.

    PTX does not say what a pointer points to, so that is taken from the `reflected` signatures of the same kernels.
    """
    signatures, declared = {}, json.loads(reflected)
    for kernel, parameters in re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", ptx):
        types = [_ptx_type(declaration) for declaration in parameters.split(",") if declaration.strip()]
        for position, (_, (kind, *_, element, _)) in enumerate(declared[kernel][1] if kernel in declared else ()):
            if kind == "pointer":
                types[position] = *types[position][:3], element, {}
        signatures[kernel] = MAX_THREADS, [(str(position), ctype) for position, ctype in enumerate(types, 1)]
    return json.dumps(signatures)
