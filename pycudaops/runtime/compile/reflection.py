"""Learns the names and types of kernels' parameters, so that a plan can pass arguments and struct fields by name.

Only names are read from the preprocessed source. Code is then generated that makes the compiler itself report each
type, size and offset (reflection.cuh), so typedefs, templates and padding are never worked out here.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from pycudaops.core.errors import PlanError
from pycudaops.core.plan import MAX_THREADS
from pycudaops.core.source import Source

HEADER = Path(__file__).with_name("reflection.cuh")
SYMBOL = "pycudaops_signatures"

_MARKER = re.compile(r'^# \d+ "(.*)".*\n', re.MULTILINE)
_TOKEN = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|\d[\w.']*|\w+|[<>=!]=|<<|&&|\|\||::|->|\S""")
_UNDEFINED = re.compile(r'^(.+?):(\d+):\d+: warning: ["\'\u2018]([A-Za-z]\w*)\W is not defined', re.MULTILINE)
_CLOSERS = {"(": ")", "{": "}", "[": "]"}

# These can stand where a field's name could.
_KEYWORDS = """auto bool char class const default delete double enum false float int long noexcept nullptr operator
    short signed struct this true typename union unsigned void volatile __restrict__ __restrict __int128"""


class KernelHeading(NamedTuple):
    name: str
    scope: str  # its namespaces, as in "a::b::"
    parameters: list[str]
    max_threads: str  # an expression


class Outline(NamedTuple):
    """The names in a source."""

    kernels: list[KernelHeading]
    fields: list[str]  # every name that a struct's field may have. The compiler finds out which are real.


class _Group(NamedTuple):
    """What is between a pair of brackets."""

    opener: str
    items: list["str | _Group"]

    def __str__(self) -> str:
        """`>>` is two tokens, since it may close two templates."""
        return f"{self.opener}{' '.join(map(str, self.items))}{_CLOSERS[self.opener]}".replace("> >", ">>")


_Items = Sequence[str | _Group]


def own_text(source: Source, preprocessed: str) -> str:
    """Return what the source's own files put in the preprocessor's output, which leaves out CUDA and the system."""
    _, *parts = _MARKER.split(preprocessed)
    own = source.files().paths
    wanted = {name for name in set(parts[::2]) if name == str(source.path) or Path(name).resolve() in own}
    text = "".join(part for name, part in zip(parts[::2], parts[1::2], strict=True) if name in wanted)
    return re.sub(r"^\s*#.*", "", text, flags=re.MULTILINE)


def refuse_undefined_macros(source: Source, warnings: str, pattern: re.Pattern[str] = _UNDEFINED) -> None:
    """`#if` takes a missing macro for 0. Other libraries rely on that, so only the source's own warnings count.

    `pattern` finds the file, the line and the macro of each. By default they are those of GCC's -Wundef.
    """
    for name, line, macro in pattern.findall(warnings):
        path = Path(name).resolve()
        if path in source.files().paths and not any(path.is_relative_to(f.resolve()) for f in source.include_dirs):
            raise PlanError(f"{source.path} needs the macro {macro} ({path.name}, line {line}), but is not given it")


def _nest(tokens: Iterator[str]) -> list[str | _Group]:
    items: list[str | _Group] = []
    for token in tokens:
        if token in _CLOSERS.values():
            break
        items.append(_Group(token, _nest(tokens)) if token in _CLOSERS else token)
    return items


def _split_at_commas(items: _Items) -> list[list[str | _Group]]:
    parts: list[list[str | _Group]] = [[]]
    depth = 0  # in the arguments of templates
    for item in items:
        depth = max(depth + (item == "<") - (item == ">"), 0)
        if item == "," and not depth:
            parts.append([])
        else:
            parts[-1].append(item)
    return parts


def _is_name(item: object) -> bool:
    return isinstance(item, str) and item.isidentifier() and item not in _KEYWORDS.split()


def _parameter_name(declaration: _Items) -> str:
    declared = declaration[: declaration.index("=")] if "=" in declaration else declaration
    return next((str(item) for item in reversed(declared) if _is_name(item)), "")


def _kernel(head: _Items, scope: str) -> KernelHeading | None:
    """Return the kernel that a function's heading defines, if it does."""
    attributes, max_threads, found = set[object](), str(MAX_THREADS), None
    for before, item in pairwise(head):
        if isinstance(item, _Group) and before == "__attribute__" and isinstance(inner := item.items[0], _Group):
            attributes.add(str(inner.items[0]))
            if inner.items[0] == "launch_bounds" and isinstance(bounds := inner.items[1], _Group):
                max_threads = str(_Group("(", _split_at_commas(bounds.items)[0]))
        elif isinstance(item, _Group) and item.opener == "(" and _is_name(before):
            found = str(before), item.items
    if "global" not in attributes or found is None:
        return None
    declarations = [] if found[1] in ([], ["void"]) else _split_at_commas(found[1])
    return KernelHeading(found[0], scope, list(map(_parameter_name, declarations)), max_threads)


def _walk(items: _Items, outline: Outline, scope: str = "", c_linkage: bool = False, in_struct: bool = False) -> None:
    head: list[str | _Group] = []  # the declaration so far
    for item in items:
        follows_name = item in (",", ";", "=") or (isinstance(item, _Group) and item.opener != "(")
        if in_struct and follows_name and head and _is_name(head[-1]):
            outline.fields.append(str(head[-1]))
        if not (isinstance(item, _Group) and item.opener == "{"):
            head = [] if item == ";" else [*head, item]
            continue
        if head == ["extern", '"C"']:
            _walk(item.items, outline, scope, c_linkage=True)
        elif "namespace" in head:
            name = "".join(map(str, head[head.index("namespace") + 1 :]))
            _walk(item.items, outline, f"{scope}{name}::" if name else scope, c_linkage)
        elif kernel := _kernel(head, scope):
            outline.kernels.extend([kernel] if c_linkage or '"C"' in head else [])
        elif any(b in ("struct", "class") and a not in ("<", ",") for a, b in zip(["", *head], head, strict=False)):
            _walk(item.items, outline, in_struct=True)
        head = []


def outline_of(text: str) -> Outline:
    """Find the `extern "C"` kernels and the structs in `own_text`."""
    outline = Outline([], ["x", "y", "z", "w"])  # These are the fields of CUDA's vector types.
    _walk(_nest(iter(_TOKEN.findall(text))), outline)
    return outline._replace(fields=list(dict.fromkeys(outline.fields)))


def generate(outline: Outline, qualifier: str) -> str:
    """Return code to follow HEADER and the source. It defines SYMBOL, and uses no macro but those in `qualifier`."""
    probes = "".join(
        f"""
    template <class S_, class Out_>
    static constexpr auto probe_{i}(Out_& out_, int) -> decltype(data_member(&S_::{name})) {{
        write_field<decltype(S_::{name})>(out_, "{name}", __builtin_offsetof(S_, {name}));
    }}
    template <class, class Out_> static constexpr void probe_{i}(Out_&, long) {{}}"""
        for i, name in enumerate(outline.fields)
    )
    calls = " ".join(f"Probes::probe_{i}<Struct>(out, 0);" for i in range(len(outline.fields)))
    kernels = "\n".join(
        f"    {{ using namespace ::{kernel.scope[:-2] or 'pycudaops_reflection'}; "
        f"write_kernel(out_, (decltype(&::{kernel.scope}{kernel.name}))0, {kernel.max_threads}); }}"
        for kernel in outline.kernels
    )
    return f"""
namespace pycudaops_reflection {{
struct Probes {{{probes}
}};
template <class Struct>
struct Fields {{
    template <class Out> static constexpr void write(Out& out) {{ {calls} }}
}};
template <int Capacity_>
constexpr Text<Capacity_> report() {{
    Text<Capacity_> out_;
{kernels}
    return out_;
}}
constexpr int capacity = report<1>().length + 1;
}}
extern "C" {{
{qualifier} auto {SYMBOL} = pycudaops_reflection::report<pycudaops_reflection::capacity>();
}}
"""


def read_report(outline: Outline, report: bytes) -> str:
    """Join the names to what the compiler left in SYMBOL, as the JSON that `signature.load_signatures` reads."""
    text = f"[{report.partition(bytes(1))[0].decode()}]".replace(",]", "]").replace(",}", "}")
    return json.dumps(
        {
            kernel.name: [max_threads, list(zip(kernel.parameters, types, strict=True))]
            for kernel, (max_threads, types) in zip(outline.kernels, json.loads(text), strict=True)
        }
    )


@cache
def fingerprint() -> str:
    """Return a digest of this mechanism, for the keys of cached code that it went into."""
    return hashlib.sha256(Path(__file__).read_bytes() + HEADER.read_bytes()).hexdigest()
