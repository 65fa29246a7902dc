"""NVRTC, NVIDIA's compiler in a library. It needs no host compiler, and comes with PyTorch, CuPy and JAX."""

import ctypes
import os
import re
import tempfile
from codecs import BOM_UTF8
from collections.abc import Sequence
from contextlib import nullcontext
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from pycudaops.core.errors import UnavailableError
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

_GLOBAL_LOCALE = c_void_p(-1)
_SILENCING = "-w", "--disable-warnings"
_INCLUDE_BY_MACRO = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
_UNDEFINED = re.compile(r'^(.+?)\((\d+)\): warning.*zero used for undefined .*"([A-Za-z]\w*)"', re.MULTILINE)
_MISSING_HEADER = re.compile(r'^(.+?\(\d+\)): .*(?:cannot|could not) open source file "((\w+)/.*?)"', re.MULTILINE)
_HEADER_WHEELS = dict.fromkeys(("cub", "cuda", "nv", "thrust"), "cccl") | {"crt": "nvcc"}  # by the header's folder


@cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        # NVRTC opens this by its name alone, which finds the one in a wheel only if it is already loaded.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"{path} cannot be loaded ({error})") from error


class Nvrtc(Compiler):
    name = "NVRTC"

    @classmethod
    def installed(cls) -> list["Nvrtc"]:
        return list(map(cls, toolkit.every_nvrtc()))

    def version(self) -> str:
        return "{}.{}".format(*self._release())

    def _release(self) -> tuple[int, int]:
        major, minor = c_int(), c_int()
        _load(self.path).nvrtcVersion(byref(major), byref(minor))
        return major.value, minor.value

    def architectures(self) -> list[int]:
        _load(self.path).nvrtcGetNumSupportedArchs(byref(count := c_int()))
        _load(self.path).nvrtcGetSupportedArchs(numbers := (c_int * count.value)())
        return list(numbers)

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
        library, program = _load(self.path), c_void_p()

        def output(name: str) -> bytes:
            library[f"nvrtcGet{name}Size"](program, byref(size := c_size_t()))
            library[f"nvrtcGet{name}"](program, data := ctypes.create_string_buffer(size.value))
            return data.raw

        with tempfile.TemporaryDirectory() as private:
            for name, content in {**_STAND_INS, _PRELUDE_NAME: PRELUDE}.items():
                Path(private, name).write_text(content)
            searched = (*folders, private, *toolkit.headers_beside(self.path))
            options = [*self._options(source), f"-arch={arch}", *(f"-I{folder}" for folder in searched)]
            main = os.fsencode(f"#include <{_PRELUDE_NAME}>\n{text}")
            library.nvrtcCreateProgram(byref(program), main, os.fsencode(Path(private, "main.cu")), 0, None, None)
            try:
                words = (c_char_p * len(options))(*map(os.fsencode, options))
                status = library.nvrtcCompileProgram(program, len(words), words)
                log = os.fsdecode(output("ProgramLog").rstrip(b"\0"))
                if not status:
                    return os.fsdecode(output("PTX").rstrip(b"\0")), output("CUBIN"), log
            finally:
                library.nvrtcDestroyProgram(byref(program))
                # Early releases leave this thread in the C locale, where Python reads and writes files as ASCII.
                ctypes.CDLL(None).uselocale(_GLOBAL_LOCALE)
        self._explain_missing_header(log)
        raise failure(source, log)

    def _options(self, source: Source) -> list[str]:
        theirs = (word for word in common_options(source) if not (_NEEDLESS_OPTION.fullmatch(word) or word[:2] == "-I"))
        ours = ["--device-int128", "--device-as-default-execution-space"]  # The second is for `constexpr` helpers.
        if self._release() >= (12, 9):
            ours.append("--no-cache")  # It would keep a cache of its own beside ours.
        return [*theirs, *ours]

    def _explain_missing_header(self, log: str) -> None:
        if (missing := _MISSING_HEADER.search(log)) and (wheel := _HEADER_WHEELS.get(missing[3])):
            major, minor = self._release()
            package = f"nvidia-cuda-{wheel}{'-cu12' * (major == 12)}=={major}.{minor}.*"
            raise UnavailableError(f"{missing[1]} needs CUDA's header {missing[2]}. Run `pip install '{package}'`")


def _with_folders_of_options(source: Source) -> Source:
    """Return the source with its `-I` options among its `include_dirs`, so that its files include those there."""
    named = (Path(option[2:].removeprefix("=")).absolute() for option in source.options if option[:2] == "-I")
    return source._replace(include_dirs=(*named, *source.include_dirs))
