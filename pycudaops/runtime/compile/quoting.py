"""Preprocesses a source with a compiler that cannot show its preprocessor's output, as NVRTC cannot.

Each of the source's own files is copied with its directives as they are, and with the code between them as the argument
of a macro that makes a `#pragma message` of it. Compiling the copies only prints those messages: the ones that the
conditions have kept, in order, and with their macros expanded.
"""

import re

_OPEN, _CLOSE = "pycudaops_open", "pycudaops_close"

# An argument is expanded only if it passes through a second macro on its way to `#`. Warning 193 is for a macro that
# `#if` does not know.
MACROS = """
#pragma nv_diag_warning 193
#define PYCUDAOPS_STRING(...) #__VA_ARGS__
#define PYCUDAOPS_EXPANDED(...) PYCUDAOPS_STRING(__VA_ARGS__)
#define PYCUDAOPS_QUOTE(...) _Pragma(PYCUDAOPS_EXPANDED(message(PYCUDAOPS_STRING(pycudaops_text __VA_ARGS__))))
"""
_MESSAGE = re.compile(r'#pragma message: "pycudaops_text(.*)"$', re.MULTILINE)

_LITERAL = r"""(?P<literal>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')"""
_COMMENT = re.compile(rf'R"(?P<mark>\w*)\(.*?\)(?P=mark)"|{_LITERAL}|//(?:\\\n|[^\n])*|/\*.*?\*/', re.DOTALL)
_PARENTHESIS = re.compile(rf"{_LITERAL}|[()]")
_DIRECTIVE = re.compile(r"^([ \t]*#(?:.*\\\n)*.*)", re.MULTILINE)
_PRAGMA_ABOUT_CODE = re.compile(r"\s*#\s*pragma\s+(?!once|push_macro|pop_macro)")


def _without_comments(text: str) -> str:
    """Raw strings go too. Their lines stay, each joined to the next, so that a directive keeps its place."""
    return _COMMENT.sub(lambda found: found["literal"] or " " + "\\\n" * found[0].count("\n"), text)


def _balanced(code: str) -> str:
    """Rename each parenthesis whose partner lies beyond a directive, since a macro's argument cannot hold it."""
    opened, unmatched = list[int](), {}
    for found in _PARENTHESIS.finditer(code):
        if found[0] == "(":
            opened.append(found.start())
        elif found[0] == ")" and opened:
            opened.pop()
        elif found[0] == ")":
            unmatched[found.start()] = f" {_CLOSE} "
    unmatched |= dict.fromkeys(opened, f" {_OPEN} ")
    return _PARENTHESIS.sub(lambda found: unmatched.get(found.start(), found[0]), code)


def quoted(text: str) -> str:
    """Return a file's copy. It needs MACROS, and each of its directives is on the same line as before."""
    parts = _DIRECTIVE.split(_without_comments(text))
    for i, part in enumerate(parts):
        lines = "\n" * part.count("\n")
        if i % 2 == 0:
            # All the code goes on one line, after the line break that ends the directive before it.
            code = " ".join(part.replace("\\\n", "").split("\n")).strip()
            parts[i] = f"{lines[: i > 0]}PYCUDAOPS_QUOTE({_balanced(code)}){lines[i > 0 :]}" if code else lines
        elif _PRAGMA_ABOUT_CODE.match(part):
            parts[i] = lines
    return "".join(parts) + "\n"


def read_text(log: str) -> str:
    """Return the preprocessed text, given what the compiler said about the copies."""
    return "\n".join(_MESSAGE.findall(log)).replace(_OPEN, "(").replace(_CLOSE, ")")
