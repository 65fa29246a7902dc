"""NVRTC, NVIDIA's compiler in a library. It needs no host compiler, and comes with PyTorch, CuPy and JAX."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from codecs import BOM_UTF8
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from pycudaops.core.errors import CompileError, UnavailableError
from pycudaops.core.source import Source
from pycudaops.runtime.compile import quoting, reflection, toolkit
from pycudaops.runtime.compile.backend import Compiler, Output, common_options, failure
from pycudaops.runtime.compile.mirror import mirror_of

_PRELUDE_NAME = "nvrtc_prelude.h"
PRELUDE = Path(__file__).with_name(_PRELUDE_NAME).read_text()

# NVRTC has no C library. It knows the functions in these headers, and the prelude has their constants.
_STAND_INS = {
    name: f"#define PYCUDAOPS_WANTS_{stem.upper()}\n#include <{_PRELUDE_NAME}>\n"
    for stem in ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
    for name in (f"{stem}.h", f"c{stem}")
} | dict.fromkeys(("cuda.h", "cuda_runtime.h", "device_launch_parameters.h"), "")

_NEEDLESS_OPTION = re.compile(r"-O\d|--?(expt-relaxed-constexpr|(expt-)?extended-lambda)")
"""nvcc's options for what NVRTC does anyway."""

_SILENCING = "-w", "--disable-warnings"
_INCLUDE_BY_MACRO = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
_UNDEFINED = re.compile(r'^(.+?)\((\d+)\): warning.*zero used for undefined .*"([A-Za-z]\w*)"', re.MULTILINE)
_MISSING_HEADER = re.compile(r'^(.+?\(\d+\)): .*(?:cannot|could not) open source file "((\w+)/.*?)"', re.MULTILINE)
_HEADER_WHEELS = dict.fromkeys(("cub", "cuda", "nv", "thrust"), "cccl") | {"crt": "nvcc"}  # by the header's folder


def _run_program(library: Path, job: object) -> Any:
    """Return what nvrtc_program.py answers. Its flags keep Python from reading the user's packages."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("nvrtc_program.py")), str(library)]
    finished = subprocess.run(command, input=pickle.dumps(job), capture_output=True)
    if finished.returncode:
        *_, cause = f"status {finished.returncode}", *os.fsdecode(finished.stderr).splitlines()
        raise (CompileError if job else UnavailableError)(f"NVRTC ({library}) does not run: {cause}")
    return pickle.loads(finished.stdout)


@cache
def _describe(library: Path) -> tuple[tuple[int, int], list[int]]:
    release, architectures = _run_program(library, job=None)
    return release, architectures


class Nvrtc(Compiler):
    name = "NVRTC"

    @classmethod
    def installed(cls) -> list["Nvrtc"]:
        return list(map(cls, toolkit.every_nvrtc()))

    def version(self) -> str:
        return "{}.{}".format(*_describe(self.path)[0])

    def architectures(self) -> list[int]:
        return _describe(self.path)[1]

    def require_complete(self) -> None:
        if not any((folder / "cuda_fp16.h").is_file() for folder in toolkit.headers_beside(self.path)):
            raise UnavailableError(f"{self} has no cuda_fp16.h beside it")

    def own_text(self, source: Source, arch: str, *, needs_every_macro: bool) -> str:
        audible = source._replace(options=tuple(word for word in source.options if word not in _SILENCING))
        with mirror_of(_with_folders_of_options(source), source.text, quoting.quoted) as (text, folders):
            _, _, log = self._run(audible, quoting.MACROS + text, arch.replace("sm_", "compute_"), folders)
        if needs_every_macro:
            reflection.refuse_undefined_macros(source, log, _UNDEFINED)
        return quoting.read_text(log)

    def compile(self, source: Source, text: str, arch: str) -> Output:
        whole = _with_folders_of_options(source)
        contents = [os.fsencode(text), *(path.read_bytes() for path in whole.files().paths)]
        # NVRTC refuses the byte-order mark that Windows editors write, and copies have none.
        has_mark = any(content.startswith(BOM_UTF8) for content in contents)
        with (
            mirror_of(whole, text, edit=str) if has_mark else nullcontext((text, [*whole.searched])) as (text, folders)
        ):
            ptx, cubin, _ = self._run(source, text, arch, folders)

        # NVRTC does not say which files it read, so we follow the includes ourselves, into CUDA's headers too.
        with_cuda = whole._replace(include_dirs=(*whole.include_dirs, *toolkit.headers_beside(self.path)))
        can_follow = not any(map(_INCLUDE_BY_MACRO.search, contents))
        other_files = set(with_cuda.files().paths - source.files().paths) if can_follow else None
        return Output(cubin or ptx.encode(), ptx, other_files)

    def _run(self, source: Source, text: str, arch: str, folders: Sequence[Path]) -> tuple[str, bytes, str]:
        """Return the PTX, the machine code unless `arch` asks only for PTX, and the warnings."""
        theirs = (word for word in common_options(source) if not (_NEEDLESS_OPTION.fullmatch(word) or word[:2] == "-I"))
        # The last lets a `constexpr` helper do without `__device__`.
        options = [*theirs, f"-arch={arch}", "--device-int128", "--device-as-default-execution-space"]
        with tempfile.TemporaryDirectory() as private:
            for name, content in {**_STAND_INS, _PRELUDE_NAME: PRELUDE}.items():
                Path(private, name).write_text(content)
            options += [f"-I{folder}" for folder in (*folders, private, *toolkit.headers_beside(self.path))]
            main, path = os.fsencode(f"#include <{_PRELUDE_NAME}>\n{text}"), os.fsencode(Path(private, "main.cu"))
            log, *code = _run_program(self.path, job=(main, path, list(map(os.fsencode, options))))
        if not code:
            self._explain_missing_header(os.fsdecode(log))
            raise failure(source, os.fsdecode(log))
        return os.fsdecode(code[0]), code[1], os.fsdecode(log)

    def _explain_missing_header(self, log: str) -> None:
        if (missing := _MISSING_HEADER.search(log)) and (wheel := _HEADER_WHEELS.get(missing[3])):
            (major, minor), _ = _describe(self.path)
            package = f"nvidia-cuda-{wheel}{'-cu12' * (major == 12)}=={major}.{minor}.*"
            raise UnavailableError(f"{missing[1]} needs CUDA's header {missing[2]}. Run `pip install '{package}'`")


def _with_folders_of_options(source: Source) -> Source:
    """Return the source with its `-I` options among its `include_dirs`, so that its files include those there."""
    named = (Path(option[2:].removeprefix("=")).absolute() for option in source.options if option[:2] == "-I")
    return source._replace(include_dirs=(*named, *source.include_dirs))
