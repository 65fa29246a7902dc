"""The compiled kernels that one context has loaded."""

import threading
from collections import defaultdict
from ctypes import c_void_p
from typing import NamedTuple

from pycudaops.core.source import Source
from pycudaops.runtime import libcuda
from pycudaops.runtime.cache import Binary
from pycudaops.runtime.compiler import compile_for_card
from pycudaops.runtime.context import Context
from pycudaops.runtime.packing import Compiled
from pycudaops.runtime.signature import load_signatures


class Function(NamedTuple):
    handle: c_void_p
    compiled: Compiled


class Module:
    """It is never unloaded, since launches may still be queued. The driver reclaims it with its context."""

    def __init__(self, context: Context, binary: Binary, digest: str) -> None:
        self.binary, self.digest, self.signatures = binary, digest, load_signatures(binary.signatures)
        self._context, self._handle = context, libcuda.load_module(binary.image)
        self._functions: dict[str, Function] = {}

    def function(self, name: str) -> Function:
        if name not in self._functions:
            with self._context.current():
                handle = libcuda.get_function(self._handle, name)
                max_threads, static_bytes = libcuda.function_limits(handle)
                libcuda.allow_dynamic_shared(handle, self._context.limits.shared_bytes - static_bytes)
            signature = self.signatures[name]
            compiled = Compiled(signature, min(max_threads, signature.max_threads), static_bytes)
            self._functions[name] = Function(handle, compiled)
        return self._functions[name]


class Modules:
    """Any number of threads may use it at once. Those that want the same source wait for one compilation."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._loaded: dict[tuple[Source, bool], Module] = {}
        self._compiling: dict[tuple[Source, bool], threading.Lock] = defaultdict(threading.Lock)

    def get(self, source: Source, *, named: bool, check_system_headers: bool = False) -> Module:
        """Return the module of `source`, compiled on first use and again if one of its own files has changed."""
        with self._compiling[key := (source, named)]:
            module, digest = self._loaded.get(key), source.files().digest
            if module is None or module.digest != digest or (check_system_headers and not module.binary.is_current()):
                with self._context.current():
                    binary = compile_for_card(source, self._context.architecture, named=named)
                    module = self._loaded[key] = Module(self._context, binary, digest)
            return module
