"""Compiles a source for a card and reads its kernels' signatures, with either compiler and through the disk cache."""

import re

from pycudaops.core.errors import CompileError
from pycudaops.core.source import Source
from pycudaops.runtime.compile import cache, choice, reflection
from pycudaops.runtime.compile.backend import STANDARD, Target, architectures_named
from pycudaops.runtime.compile.nvcc import Nvcc
from pycudaops.runtime.compile.nvrtc import PRELUDE
from pycudaops.runtime.compile.signature import signatures_in_ptx
from pycudaops.runtime.cuda import cards, libcuda


def _compile(source: Source, target: Target, *, named: bool, reflects: bool) -> cache.Binary:
    compiler, text, arch, reflected = target.compiler, source.text, target.arch_for(source), "{}"
    if reflects:
        outline = reflection.outline_of(compiler.own_text(source, arch, needs_every_macro=named))
        outline = outline if named else outline._replace(fields=[])
        text += "".join(f"#undef {name}\n" for name, _ in source.macros)
        text = reflection.HEADER.read_text() + text + reflection.generate(outline, "__device__")
    image, ptx, other_files = compiler.compile(source, text, arch)
    if reflects:
        numbers = re.findall(rf"{reflection.SYMBOL}\[\d+\] = \{{(.*?)\}}", ptx)
        reflected = reflection.read_report(outline, bytes(int(n) for found in numbers for n in found.split(",")))
    signatures = reflected if named else signatures_in_ptx(ptx, reflected)
    headers = None if other_files is None else cache.stamps_of({compiler.path, *other_files})
    return cache.Binary(image, signatures, headers)


def build(source: Source, target: Target, *, named: bool) -> cache.Binary:
    """With `named`, which plans need, signatures have the names of parameters and fields, and a macro that `#if` misses
    is an error. Without it, any source that the compiler takes will do.
    """
    try:
        return _compile(source, target, named=named, reflects=True)
    except CompileError:
        if named:
            raise
    # What failed may be our own code, as it does under C++11. If not, the errors are clearer without that.
    return _compile(source, target, named=False, reflects=False)


def compile_for_card(source: Source, architecture: int, *, named: bool) -> cache.Binary:
    """Return the code of `source`, from the cache or else from `build`."""
    # Choosing a compiler means running it, so entries are filed under the first, and each names the one that made it.
    compilers, _ = choice.candidates()
    first = compilers[0] if compilers else choice.target_for(architecture).compiler
    machine = architecture, cards.imitated, libcuda.driver_version()
    key = machine, choice.wanted() == "nvcc", STANDARD, named, reflection.fingerprint(), PRELUDE
    return cache.cached(source, first.path, key, lambda: build(source, choice.target_for(architecture), named=named))


def check_compiles(source: Source, architecture: int) -> bool:
    """Raise `CompileError` if nvcc refuses `source`, or return False if there is no nvcc. This needs no driver."""
    wanted = min((number for number, suffix in architectures_named(source).items() if suffix), default=architecture)
    if (nvcc := next((each for each in Nvcc.installed() if wanted in each.architectures()), None)) is None:
        return False

    def check() -> cache.Binary:
        nvcc.check(source, Target(nvcc, wanted).arch_for(source))
        return cache.Binary(b"", "", {})

    cache.cached(source, nvcc.path, ("compiles", wanted, STANDARD), check)
    return True
