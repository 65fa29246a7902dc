"""Kernel signatures, as a compiler reports them."""

import json
import re
from typing import Any, NamedTuple

from pycudaops.core.plan import MAX_THREADS


class CType(NamedTuple):
    """`kind` is "int", "uint", "float", "bfloat", "pointer", "array" or "struct".

    PTX says less: there "word" stands for any integer or pointer, and a struct or a `__half` has no fields.
    """

    kind: str
    size: int
    alignment: int
    element: "CType | None"  # what a pointer points to or an array holds, unless that is void
    fields: "dict[str, tuple[int, CType]]"  # with their offsets

    def __str__(self) -> str:
        return f"{self.kind}{8 * self.size}"


class Signature(NamedTuple):
    max_threads: int  # in a block, by the kernel's `__launch_bounds__`
    parameters: tuple[tuple[str, CType], ...]


def _load_type(kind: str, size: int, alignment: int, element: Any, fields: dict[str, Any]) -> CType:
    members = {name: (offset, _load_type(*described)) for name, (offset, described) in fields.items()}
    return CType(kind, size, alignment, element and _load_type(*element), members)


def load_signatures(text: str) -> dict[str, Signature]:
    return {
        kernel: Signature(max_threads, tuple((name, _load_type(*described)) for name, described in parameters))
        for kernel, (max_threads, parameters) in json.loads(text).items()
    }


def _ptx_type(declaration: str) -> CType:
    if array := re.search(r"\.align (\d+) \.b8 \S+\[(\d+)\]", declaration):
        return CType("struct", int(array[2]), int(array[1]), None, {})
    letter, bits = re.findall(r"\.([usbf])(\d+)\b", declaration)[0]
    return CType("float" if letter == "f" else "word", int(bits) // 8, int(bits) // 8, None, {})


def signatures_in_ptx(ptx: str) -> str:
    """Return the JSON for every kernel in `ptx`, C++ ones too. Parameters have no names there, so they are numbered."""
    signatures = {}
    for kernel, parameters in re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", ptx):
        types = [_ptx_type(declaration) for declaration in parameters.split(",") if declaration.strip()]
        signatures[kernel] = MAX_THREADS, [(str(position), ctype) for position, ctype in enumerate(types, 1)]
    return json.dumps(signatures)
