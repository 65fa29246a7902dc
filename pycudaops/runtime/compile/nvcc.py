"""nvcc, which PyCUDA runs. It needs a host compiler, and so takes any header that the machine has."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

from pycudaops.core import source as sources
from pycudaops.core.errors import CompileError, UnavailableError
from pycudaops.core.source import Source
from pycudaops.runtime.compile import reflection, toolkit
from pycudaops.runtime.compile.backend import Compiler, Output, common_options, failure
from pycudaops.runtime.cuda import driver

_T = TypeVar("_T")

_WITHOUT_NEW_MATH = ("-U_GNU_SOURCE", "-D_DEFAULT_SOURCE")
"""From 2.42, glibc declares an `rsqrt` that clashes with CUDA's. These hide it, but also what <mutex> needs, so they
are given only after that error."""
_CLASH = re.compile(r"mathcalls\.h.*\b(rsqrt|sinpi|cospi)|\b(rsqrt|sinpi|cospi).*mathcalls\.h", re.DOTALL)
_clashing: set[Path] = set()


@cache
def _ask(nvcc: Path, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise UnavailableError(f"{nvcc} does not run ({error})") from error


class Nvcc(Compiler):
    name = "nvcc"

    @classmethod
    def installed(cls) -> list["Nvcc"]:
        return list(map(cls, toolkit.every_nvcc()))

    def version(self) -> str:
        found = re.search(r"V(\d[\d.]*)", _ask(self.path, "--version"))
        return found[1] if found else "0.0"

    def architectures(self) -> list[int]:
        return [int(number) for number in re.findall(r"compute_(\d+)", _ask(self.path, "--list-gpu-arch"))]

    def require_complete(self) -> None:
        toolkit.find_host_compiler()
        driver.import_pycuda()

    def own_text(self, source: Source, arch: str, *, needs_every_macro: bool) -> str:
        def preprocess(options: list[str], private: Path) -> str:
            finished = self._run(source, private, "--preprocess", f"-arch={arch}", *options, "-Xcompiler=-Wundef")
            if finished.returncode:  # The other lines are from -Wundef, about CUDA's files.
                errors = (line for line in finished.stderr.splitlines() if "error" in line or "fatal" in line)
                raise failure(source, "\n".join(errors) or finished.stderr)
            if needs_every_macro:
                reflection.refuse_undefined_macros(source, finished.stderr)
            return reflection.own_text(source, finished.stdout)

        return self._in_private_folder(source, preprocess)

    def compile(self, source: Source, text: str, arch: str) -> Output:
        """This is the compiling half of `SourceModule`.

        Its other half loads the code while it holds the GIL. Loading waits for the device, so that would deadlock with
        any host callback in Python that is still queued.
        """
        import pycuda.compiler

        def build(options: list[str], private: Path) -> Output:
            is_ptx = arch.startswith("compute")
            try:
                image = pycuda.compiler.compile(
                    text,
                    nvcc=str(self.path),
                    options=[*options, "--keep", "--keep-dir", str(private)],
                    arch=arch,
                    target="ptx" if is_ptx else "cubin",
                    no_extern_c=True,
                    cache_dir=False,
                )
            except driver.import_pycuda().CompileError as error:
                output = "".join(os.fsdecode(stream) for stream in (error.stdout, error.stderr) if stream)
                raise failure(source, output) from None
            ptx = image if is_ptx else max(private.glob("kernel*.ptx")).read_bytes()
            preprocessed = "".join(os.fsdecode(kept.read_bytes()) for kept in private.glob("*.ii"))
            entered = set(re.findall(r'^# 1 "([^<].*)" 1', preprocessed, re.MULTILINE))
            others = {Path(name).resolve() for name in entered} - source.files().paths
            return Output(bytes(image), os.fsdecode(ptx), others)

        return self._in_private_folder(source, build)

    def check(self, source: Source, arch: str) -> None:
        """Raise `CompileError` if it refuses `source`. This needs neither PyCUDA nor a driver."""

        def build(options: list[str], private: Path) -> None:
            if (finished := self._run(source, private, "--cubin", f"-arch={arch}", *options)).returncode:
                raise failure(source, finished.stdout + finished.stderr)

        self._in_private_folder(source, build)

    def _run(self, source: Source, private: Path, *options: str) -> subprocess.CompletedProcess[str]:
        (path := private / "main.cu").write_text(source.text)
        # The working folder stays the user's, since an option may name a path that starts there.
        command = [str(self.path), *options, f"--output-directory={private}", str(path)]
        return subprocess.run(command, capture_output=True, text=True, errors="surrogateescape")

    def _in_private_folder(self, source: Source, step: Callable[[list[str], Path], _T]) -> _T:
        """Run `step` with the source's options, and once more if it shows that this nvcc clashes with the C library."""
        is_known_to_clash = self.path in _clashing
        with tempfile.TemporaryDirectory() as private:
            # We may be installed under a name that nvcc's shell would act on, so it gets a link to our headers.
            (link := Path(private, "pycudaops")).symlink_to(sources.KERNEL_FOLDER)
            try:
                return step(self._options(source, sources.header_folders(link)), Path(private))
            except CompileError as error:
                if is_known_to_clash or not _CLASH.search(str(error)):
                    raise CompileError(str(error).replace(str(link), str(sources.KERNEL_FOLDER))) from None
        _clashing.add(self.path)
        return self._in_private_folder(source, step)

    def _options(self, source: Source, our_headers: tuple[Path, ...]) -> list[str]:
        options = [*common_options(source), *(f"-I{folder}" for folder in (*source.include_dirs, *our_headers))]
        options.append("-Wno-deprecated-gpu-targets")  # On a V100, nvcc 12.8 and later would warn at every compilation.
        variables = (f"{name}={text}" for name, text in os.environ.items() if "NVCC_" in name)
        names_host = re.search("ccbin|compiler-bindir", " ".join([*source.options, *variables]), re.IGNORECASE)
        if (host := toolkit.conda_compiler(self.path)) and not names_host:
            options.append(f"-ccbin={host}")  # The environment has not been activated, which would have said so.
        return [*options, *_WITHOUT_NEW_MATH] if self.path in _clashing else options
