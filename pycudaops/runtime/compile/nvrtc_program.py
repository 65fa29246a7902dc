"""NVRTC as a program. It is given the library's path, reads its input as a pickle, and writes its output as one.

Within one process NVRTC compiles largely one file at a time, and early releases change the locale. So each compilation
has a process of its own, as with nvcc. This file imports nothing of ours, so that it starts quickly.
"""

import ctypes
import os
import pickle
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p


def load(path: str) -> ctypes.CDLL:
    folder = os.path.dirname(path)
    # NVRTC opens this by its name alone, which finds the one in a wheel only if it is already loaded.
    for name in os.listdir(folder):
        if name.startswith("libnvrtc-builtins.so."):
            ctypes.CDLL(os.path.join(folder, name))
    return ctypes.CDLL(path)


def describe(library: ctypes.CDLL) -> tuple[tuple[int, int], list[int]]:
    """Return its release, and the architectures that it compiles for."""
    library.nvrtcVersion(byref(major := c_int()), byref(minor := c_int()))
    library.nvrtcGetNumSupportedArchs(byref(count := c_int()))
    library.nvrtcGetSupportedArchs(architectures := (c_int * count.value)())
    return (major.value, minor.value), list(architectures)


def compile_text(library: ctypes.CDLL, text: bytes, name: bytes, options: list[bytes]) -> tuple[bytes, ...]:
    """Return the log, and unless it failed, the PTX and the machine code."""
    if describe(library)[0] >= (12, 9):
        options.append(b"--no-cache")  # It would start the driver, to keep a cache of its own beside ours.
    library.nvrtcCreateProgram(byref(program := c_void_p()), text, name, 0, None, None)
    failed = library.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options))

    def output(kind: str) -> bytes:
        library[f"nvrtcGet{kind}Size"](program, byref(size := c_size_t()))
        library[f"nvrtcGet{kind}"](program, data := ctypes.create_string_buffer(size.value))
        return data.raw if kind == "CUBIN" else data.value

    return tuple(map(output, ["ProgramLog"] if failed else ["ProgramLog", "PTX", "CUBIN"]))


if __name__ == "__main__":
    library, job = load(sys.argv[1]), pickle.load(sys.stdin.buffer)
    sys.stdout.buffer.write(pickle.dumps(compile_text(library, *job) if job else describe(library)))
