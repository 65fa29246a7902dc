"""Compiles a source for a card with PyCUDA's `SourceModule`, through the disk cache."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from pycudaops.core import source as sources
from pycudaops.core.errors import CompileError
from pycudaops.core.source import Source
from pycudaops.runtime import cache, driver, reflection, toolkit
from pycudaops.runtime.signature import signatures_in_ptx

STANDARD = "-std=c++17"


def _options(source: Source, private: Path) -> list[str]:
    # We may be installed under a name that nvcc's shell would act on, so it gets a link to our headers.
    (link := private / "pycudaops").symlink_to(sources.KERNEL_FOLDER)
    folders = (*source.include_dirs, *sources.header_folders(link))
    standard = [] if any(option.lstrip("-").startswith("std") for option in source.options) else [STANDARD]
    return [*standard, *source.options, *(f"-I{folder}" for folder in folders)]


def _failure(source: Source, output: str, private: Path) -> CompileError:
    return CompileError(
        f"{source} did not compile:\n{output.replace(str(private / 'pycudaops'), str(sources.KERNEL_FOLDER))}"
    )


def _outline(source: Source, nvcc: Path, options: list[str], private: Path) -> reflection.Outline:
    (path := private / "outline.cu").write_text(source.text)
    command = [str(nvcc), "--preprocess", *options, "-Xcompiler=-Wundef", str(path)]
    finished = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
    if finished.returncode:
        errors = (line for line in finished.stderr.splitlines() if "error" in line or "fatal" in line)
        raise _failure(source, "\n".join(errors) or finished.stderr, private)  # The rest is -Wundef about CUDA's files.
    reflection.refuse_undefined_macros(source, finished.stderr)
    return reflection.outline_of(reflection.own_text(source, finished.stdout))


def _compile(source: Source, named: bool, nvcc: Path, target: toolkit.Target, private: Path) -> cache.Binary:
    import pycuda.compiler

    arch = f"{'compute' if target.ptx else 'sm'}_{target.architecture}"
    text, options = source.text, _options(source, private)
    if named:
        outline = _outline(source, nvcc, [*options, f"-arch={arch}"], private)
        text += "".join(f"#undef {name}\n" for name, _ in source.macros)
        text += reflection.HEADER.read_text() + reflection.generate(outline, "__device__")
    options += ["--keep", "--keep-dir", str(private)]
    common = {"nvcc": str(nvcc), "arch": arch, "options": options, "no_extern_c": True, "cache_dir": str(private)}
    try:
        if target.ptx or "PYCUDA_DISABLE_CACHE" in os.environ:  # `SourceModule` would leave no image behind.
            image = pycuda.compiler.compile(text, target="ptx" if target.ptx else "cubin", **common)
        else:
            # PyCUDA shows no function's handle, which a launch on another library's stream needs, so only the cubin is
            # kept. The driver loads it again for us.
            pycuda.compiler.SourceModule(text, **common)
            image = next(private.glob("[0-9a-f]" * 32 + ".cubin")).read_bytes()
    except driver.load().CompileError as error:
        output = "".join(os.fsdecode(stream) for stream in (error.stdout, error.stderr) if stream)
        raise _failure(source, output, private) from None

    ptx = os.fsdecode(image if target.ptx else (private / "kernel.ptx").read_bytes())
    if named:
        numbers = re.findall(rf"{reflection.SYMBOL}\[\d+\] = \{{(.*?)\}}", ptx)
        signatures = reflection.read_report(outline, bytes(int(n) for found in numbers for n in found.split(",")))
    else:
        signatures = signatures_in_ptx(ptx)
    preprocessed = "".join(os.fsdecode(kept.read_bytes()) for kept in private.glob("*.ii"))
    return cache.Binary(image, signatures, cache.other_headers(source, preprocessed))


def compile_for_card(source: Source, architecture: int, *, named: bool) -> cache.Binary:
    """Call this with the card's context current.

    With `named`, which plans need, signatures have the names of parameters and fields, and a macro that `#if` misses is
    an error. Without it, any source that nvcc takes will do.
    """
    nvcc = toolkit.find_nvcc()

    def build() -> cache.Binary:
        with tempfile.TemporaryDirectory() as private:
            return _compile(source, named, nvcc, toolkit.require_compilers(architecture), Path(private))

    return cache.cached(source, nvcc, (architecture, STANDARD, named and reflection.fingerprint()), build)
