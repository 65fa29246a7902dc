"""Turns a `.cu` file into a module of the current context, through the disk cache."""

import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from pycudaops.core.errors import CompileError
from pycudaops.core.plan import Source
from pycudaops.runtime import cache, driver, toolkit
from pycudaops.runtime.signature import Signature, parse_signatures

OPTIONS = ("-std=c++17",)


class Module(NamedTuple):
    loaded: Any
    signatures: dict[str, Signature]
    binary: cache.Binary


def _check(source: Source) -> None:
    for name, value in source.defines:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"KernelRegistry: defines has the name {name!r}, but names must be C identifiers")
        if not re.fullmatch(r"[\w.+-]+( \w+)*", value, re.ASCII):
            raise ValueError(f"KernelRegistry: define {name} is {value!r}, but must be a number or a plain name")
    if re.search(r'["\\\r\n]', str(source.path)):
        raise ValueError(f"KernelRegistry: path is {str(source.path)!r}, but must hold no quote, backslash or newline")
    if not source.path.is_file():
        raise ValueError(f"KernelRegistry: path is {str(source.path)!r}, but must name a .cu file that exists")


def _compile(source: Source, nvcc: Path, target: toolkit.Target, private: Path) -> tuple[Any, cache.Binary]:
    import pycuda.compiler

    cuda, started = driver.load(), time.time()
    text = source.text  # As options, defines would reach nvcc's shell, and CUDA's implicit headers, which use `T`.
    options = [*OPTIONS, "--keep", "--keep-dir", str(private)]
    common = {"nvcc": str(nvcc), "options": options, "no_extern_c": True, "cache_dir": str(private)}
    try:
        if target.ptx:
            image = pycuda.compiler.compile(text, arch=f"compute_{target.architecture}", target="ptx", **common)
            loaded, ptx = cuda.module_from_buffer(image), image.decode()
        else:
            loaded = pycuda.compiler.SourceModule(text, arch=f"sm_{target.architecture}", **common).module
            # There is no cubin under PYCUDA_DISABLE_CACHE, which then disables our cache too.
            image = b"".join(path.read_bytes() for path in private.glob("[0-9a-f]" * 32 + ".cubin"))
            ptx = (private / "kernel.ptx").read_text()
    except cuda.CompileError as error:
        output = "".join(os.fsdecode(stream) for stream in (error.stdout, error.stderr) if stream)
        raise CompileError(f"{source} did not compile:\n{output}") from None
    declarations = "\n".join(re.findall(r"\.entry[^)]*\)", ptx))
    return loaded, cache.Binary(image, declarations, cache.digest_inputs(private, started))


def load_module(source: Source, architecture: int) -> Module:
    _check(source)
    nvcc = toolkit.find_nvcc()
    entry = cache.entry_for(source, nvcc, architecture, OPTIONS)
    with driver.translated_errors():
        if binary := cache.read(entry):
            loaded = driver.load().module_from_buffer(binary.image)
        else:
            with tempfile.TemporaryDirectory() as private:
                loaded, binary = _compile(source, nvcc, toolkit.require_compilers(architecture), Path(private))
            if binary.image:
                cache.write(entry, binary)
    return Module(driver.keep_for_good(loaded), parse_signatures(binary.declarations), binary)
