"""Compiles a `.cu` file with g++, through the disk cache, into a library that holds all its kernels."""

import atexit
import ctypes
import re
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

from pycudaops.core import source as sources
from pycudaops.core.errors import CompileError
from pycudaops.core.plan import Limits
from pycudaops.core.source import Source
from pycudaops.runtime.compile import cache as disk_cache
from pycudaops.runtime.compile import reflection, toolkit
from pycudaops.runtime.compile.backend import STANDARD

LIMITS = Limits(multiprocessors=132, shared_bytes=227 * 1024, architecture=90)
"""An H100's, so that plans are the same as there."""

ENTRY = "host_entry_{}"
"""The name of the function that unpacks a kernel's arguments and calls it."""

_HERE = Path(__file__).parent
_OPTIONS = (
    *(STANDARD, "-pipe", "-ffp-contract=off", "-fno-exceptions", "-fno-threadsafe-statics"),
    "-ftoplevel-reorder",  # This lets g++ drop unused functions: see host_cuda.h.
    # Every variant is a library with the same symbols, so all but its exports must stay private to it.
    *("-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"),
)
_CHECKED = (  # Each store through a pointer then calls scheduler.cpp first.
    "-fsanitize=alignment,bounds,kernel-address",
    *(
        f"--param=asan-{name}=0"
        for name in ("instrumentation-with-call-threshold", "instrument-reads", "stack", "globals")
    ),
)
_LIBRARIES = ("-nodefaultlibs", "-lm", "-lc", "-lgcc", "-Wl,-z,defs")  # scheduler.cpp stands in for the sanitizer's.
_EXPORT = '__attribute__((visibility("default")))'

_DYNAMIC_SHARED = re.compile(
    r"(?:extern(?P<between>\s[^;{}]*?)__shared__|__shared__\s+extern)\b(?P<type>[^;]*?)(?P<name>\w+)\s*(?P<axes>\[\s*\][^;]*);"
)
_ATTRIBUTE = re.compile(r"(?:__attribute__|alignas)\s*\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)")
_UNDECLARED_INTRINSIC = re.compile(r"error: (?:there are no arguments to )?\W(__\w+|atomic\w+)\W (?:was not|that dep)")

_preparing = threading.Lock()


def _run(what: object, *command: str | Path) -> subprocess.CompletedProcess[str]:
    finished = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")
    if finished.returncode:
        missing = ", ".join(dict.fromkeys(_UNDECLARED_INTRINSIC.findall(finished.stderr)))
        cause = f"uses {missing}, which host emulation lacks" if missing else "did not compile for the host"
        raise CompileError(f"{what} {cause}:\n{finished.stderr}")
    return finished


@cache
def _prepared(*command: str | Path) -> Path:
    """Return a folder with the precompiled header and the scheduler. CUDA's headers take most of a compilation."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (header := folder / "host.h").write_text(f'#include "{_HERE / "host_cuda.h"}"\n#include "{reflection.HEADER}"\n')
    _run(header, *command, "-w", *_CHECKED, "-x", "c++-header", header, "-o", f"{header}.gch")
    # The C library's checked `longjmp` refuses to change stacks.
    scheduling = ("-O2", "-U_FORTIFY_SOURCE", f"-DHOST_SHARED_BYTES={LIMITS.shared_bytes}", _HERE / "scheduler.cpp")
    _run("the scheduler", *command, "-w", *scheduling, "-c", "-o", folder / "scheduler.o")
    return folder


def _with_shared_memory(preprocessed: str) -> str:
    """Make each dynamic array a name for the scheduler's, and each static variable one that it can find and poison."""

    def alias(found: re.Match[str]) -> str:
        element = _ATTRIBUTE.sub("", (found["between"] or "") + found["type"])
        return f"auto& {found['name']} = *reinterpret_cast<{element} (*){found['axes']}>(host::dynamic_shared);"

    return re.sub(r"\b__shared__\b", "thread_local", _DYNAMIC_SHARED.sub(alias, preprocessed))


def _entries(outline: reflection.Outline) -> str:
    return "".join(
        f'extern "C" {_EXPORT} void {ENTRY.format(kernel.name)}(const char* packed) '
        f"{{ host::unpack_and_call(::{kernel.scope}{kernel.name}, packed); }}\n"
        for kernel in outline.kernels
    )


def _compile(source: Source, command: tuple[str | Path, ...], private: Path) -> disk_cache.Binary:
    with _preparing:
        prepared = _prepared(*command)
    main, whole, library = private / "main.cpp", private / "whole.ii", private / "library.so"
    main.write_text(f'#include "{prepared / "host.h"}"\n{source.text}')
    options = [f"-I{folder}" for folder in source.searched]
    options += [option for option in source.options if option.startswith(("-D", "-U", "-I"))]  # The rest are nvcc's.
    preprocessed = _run(
        source, *command, *_CHECKED, *options, "-E", "-ftrack-macro-expansion=0", "-fpch-preprocess", "-Wundef", main
    )
    reflection.refuse_undefined_macros(source, preprocessed.stderr)

    own = reflection.own_text(source, preprocessed.stdout)
    if assembly := re.search(r'\b(?:asm|__asm__)\b[^"]*"([^"]*)', own):
        raise CompileError(
            f"{source} has inline PTX ({assembly[1].strip()}), which host emulation lacks. "
            "Put it under `#ifdef __CUDA_ARCH__`, with plain C++ under `#else`"
        )
    outline = reflection.outline_of(own)
    generated = f'# 1 "generated"\n{reflection.generate(outline, _EXPORT)}{_entries(outline)}'
    whole.write_text(_with_shared_memory(preprocessed.stdout) + generated, errors="surrogateescape")
    _run(source, *command, "-w", *_CHECKED, "-shared", whole, prepared / "scheduler.o", *_LIBRARIES, "-o", library)

    report = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(library)), reflection.SYMBOL)))
    return disk_cache.Binary(library.read_bytes(), reflection.read_report(outline, report), {})


@cache
def _own_files() -> tuple[bytes, ...]:
    return tuple((_HERE / name).read_bytes() for name in ("compiler.py", "host_cuda.h", "scheduler.cpp", "scheduler.h"))


def compile_for_host(source: Source) -> disk_cache.Binary:
    compiler, headers = toolkit.find_host_compiler(), toolkit.find_headers()
    command = (compiler, *_OPTIONS, "-isystem", headers, "-isystem", headers / "cccl")

    def build() -> disk_cache.Binary:
        with tempfile.TemporaryDirectory() as private:
            return _compile(source, command, Path(private))

    toolkit_version = sources.stamp(headers / "cuda_fp16.h")[:1]
    return disk_cache.cached(source, compiler, (toolkit_version, _own_files(), reflection.fingerprint()), build)
