"""Compiles a source for a card with PyCUDA's compiler, through the disk cache."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pycudaops.core import source as sources
from pycudaops.core.errors import CompileError, UnavailableError
from pycudaops.core.source import Source
from pycudaops.runtime.compile import cache, reflection, toolkit
from pycudaops.runtime.compile.signature import signatures_in_ptx
from pycudaops.runtime.cuda import cards, driver, libcuda

STANDARD = "-std=c++17"

_WITHOUT_NEW_MATH = ("-U_GNU_SOURCE", "-D_DEFAULT_SOURCE")
"""From 2.42, glibc declares an `rsqrt` that clashes with CUDA's. These hide it, but also what <mutex> needs, so they
are given only after that error."""
_CLASH = re.compile(r"mathcalls\.h.*\b(rsqrt|sinpi|cospi)|\b(rsqrt|sinpi|cospi).*mathcalls\.h", re.DOTALL)
_clashing: set[Path] = set()
_ARCHITECTURE_OPTION = re.compile(
    r"(?<!\S)(?:-arch|--gpu-architecture|-code|--gpu-code|-gencode|--generate-code)[= ]\S+"
)


def _architectures_named(source: Source) -> dict[int, str]:
    """Return those in its options, each with its suffix. With "a", as in sm_90a, code runs on no other card."""
    named = " ".join(_ARCHITECTURE_OPTION.findall(" ".join(source.options)))
    return {int(number): suffix for number, suffix in sorted(re.findall(r"(?:sm|compute)_(\d+)([af]?)", named))}


def _architecture(source: Source, target: toolkit.Target) -> str:
    """Return nvcc's name for the card. A source's options can add only the suffix for the card's own instructions."""
    suffixes = _architectures_named(source)
    if target.architecture not in suffixes and suffixes and set(suffixes.values()) == {"a"}:
        wanted = " or ".join(f"sm_{number}a" for number in suffixes)
        raise CompileError(f"{source} asks for the instructions of {wanted}, but this card is sm_{target.architecture}")
    return f"{'compute' if target.ptx else 'sm'}_{target.architecture}{suffixes.get(target.architecture, '')}"


def _options(source: Source, nvcc: Path, private: Path) -> list[str]:
    # We may be installed under a name that nvcc's shell would act on, so it gets a link to our headers.
    (link := private / "pycudaops").symlink_to(sources.KERNEL_FOLDER)
    others = _ARCHITECTURE_OPTION.sub("", " ".join(source.options)).split()
    options = [*others, *(f"-I{folder}" for folder in (*source.include_dirs, *sources.header_folders(link)))]
    if not any(option.lstrip("-").startswith("std") for option in source.options):
        options.append(STANDARD)
    options.append("-Wno-deprecated-gpu-targets")  # On a V100, nvcc 12.8 and later would warn at every compilation.
    chosen = " ".join([*source.options, *(f"{name}={text}" for name, text in os.environ.items() if "NVCC_" in name)])
    if (host := toolkit.conda_compiler(nvcc)) and not re.search("ccbin|compiler-bindir", chosen, re.IGNORECASE):
        options.append(f"-ccbin={host}")  # The environment has not been activated, which would have said so.
    if nvcc in _clashing:
        options += _WITHOUT_NEW_MATH
    if cards.imitated:
        options.append(f"-DIMITATED_ARCH={10 * cards.imitated.architecture}")
    return options


def _failure(source: Source, output: str, private: Path) -> CompileError:
    return CompileError(
        f"{source} did not compile:\n{output.replace(str(private / 'pycudaops'), str(sources.KERNEL_FOLDER))}"
    )


def _outline(source: Source, named: bool, nvcc: Path, options: list[str], private: Path) -> reflection.Outline:
    (path := private / "outline.cu").write_text(source.text)
    command = [str(nvcc), "--preprocess", *options, "-Xcompiler=-Wundef", str(path)]
    finished = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
    if finished.returncode:
        errors = (line for line in finished.stderr.splitlines() if "error" in line or "fatal" in line)
        raise _failure(source, "\n".join(errors) or finished.stderr, private)  # The rest is -Wundef about CUDA's files.
    outline = reflection.outline_of(reflection.own_text(source, finished.stdout))
    if not named:
        return outline._replace(fields=[])
    reflection.refuse_undefined_macros(source, finished.stderr)
    return outline


def _run_nvcc(text: str, target: toolkit.Target, **options: Any) -> bytes:
    """This is the compiling half of `SourceModule`.

    Its other half loads the code while it holds the GIL. Loading waits for the device, so that would deadlock with any
    host callback in Python that is still queued.
    """
    import pycuda.compiler

    options |= {"nvcc": str(target.nvcc), "no_extern_c": True, "cache_dir": False}
    return bytes(pycuda.compiler.compile(text, target="ptx" if target.ptx else "cubin", **options))


def _compile(source: Source, target: toolkit.Target, private: Path, *, named: bool, reflects: bool) -> cache.Binary:
    text, arch, options = source.text, _architecture(source, target), _options(source, target.nvcc, private)
    if reflects:
        outline = _outline(source, named, target.nvcc, [*options, f"-arch={arch}"], private)
        text += "".join(f"#undef {name}\n" for name, _ in source.macros)
        text = reflection.HEADER.read_text() + text + reflection.generate(outline, "__device__")
    try:
        image = _run_nvcc(text, target, arch=arch, options=[*options, "--keep", "--keep-dir", str(private)])
    except driver.load().CompileError as error:
        output = "".join(os.fsdecode(stream) for stream in (error.stdout, error.stderr) if stream)
        raise _failure(source, output, private) from None

    ptx, reflected = os.fsdecode(image if target.ptx else max(private.glob("kernel*.ptx")).read_bytes()), "{}"
    if reflects:
        numbers = re.findall(rf"{reflection.SYMBOL}\[\d+\] = \{{(.*?)\}}", ptx)
        reflected = reflection.read_report(outline, bytes(int(n) for found in numbers for n in found.split(",")))
    preprocessed = "".join(os.fsdecode(kept.read_bytes()) for kept in private.glob("*.ii"))
    signatures = reflected if named else signatures_in_ptx(ptx, reflected)
    return cache.Binary(image, signatures, cache.other_files(source, preprocessed, target.nvcc))


def target_for(architecture: int) -> toolkit.Target:
    """An imitated card gets its PTX, or if no nvcc here has that, the oldest that there is."""
    if not cards.imitated:
        return toolkit.choose_target(architecture)
    try:
        return toolkit.choose_target(architecture)._replace(ptx=True)
    except UnavailableError:
        nvcc = toolkit.choose_target(libcuda.first_architecture() or architecture).nvcc
        return toolkit.Target(nvcc, min(toolkit.architectures_of(nvcc)), ptx=True)


def _in_private_folder(nvcc: Path, build: Callable[[Path], cache.Binary]) -> cache.Binary:
    """Run `build`, and once more if it shows that this nvcc clashes with the C library."""
    is_known_to_clash = nvcc in _clashing
    try:
        with tempfile.TemporaryDirectory() as private:
            return build(Path(private))
    except CompileError as error:
        if is_known_to_clash or not _CLASH.search(str(error)):
            raise
    _clashing.add(nvcc)
    return _in_private_folder(nvcc, build)


def _build(source: Source, architecture: int, named: bool) -> cache.Binary:
    target = target_for(architecture)
    try:
        return _in_private_folder(target.nvcc, partial(_compile, source, target, named=named, reflects=True))
    except CompileError:
        if named:
            raise
    # What failed may be our own code, as it does under C++11. If not, the errors are clearer without that.
    return _in_private_folder(target.nvcc, partial(_compile, source, target, named=False, reflects=False))


def check_compiles(source: Source, architecture: int) -> bool:
    """Raise `CompileError` if nvcc refuses `source`, or return False if there is no nvcc. This needs no driver."""
    wanted = min((number for number, suffix in _architectures_named(source).items() if suffix), default=architecture)
    nvcc = next((each for each in toolkit.every_nvcc() if wanted in toolkit.architectures_of(each)), None)
    if nvcc is None:
        return False

    def build(private: Path) -> cache.Binary:
        (private / "main.cu").write_text(source.text)
        arch = _architecture(source, toolkit.Target(nvcc, wanted, ptx=False))
        command = [str(nvcc), "--cubin", f"-arch={arch}", *_options(source, nvcc, private), "main.cu"]
        finished = subprocess.run(command, cwd=private, capture_output=True, text=True, errors="surrogateescape")
        if finished.returncode:
            raise _failure(source, finished.stdout + finished.stderr, private)
        return cache.Binary(b"", "", {})

    cache.cached(source, nvcc, ("compiles", wanted, STANDARD), partial(_in_private_folder, nvcc, build))
    return True


def compile_for_card(source: Source, architecture: int, *, named: bool) -> cache.Binary:
    """Return the code of `source`, from the cache or else from nvcc.

    With `named`, which plans need, signatures have the names of parameters and fields, and a macro that `#if` misses is
    an error. Without it, any source that nvcc takes will do.
    """
    # Choosing an nvcc means running it, so entries are filed under the first, and each names the one that it is from.
    first = next(iter(toolkit.every_nvcc()), None) or target_for(architecture).nvcc
    machine = architecture, cards.imitated, libcuda.driver_version()
    key = machine, STANDARD, named, reflection.fingerprint()
    return cache.cached(source, first, key, lambda: _build(source, architecture, named))
