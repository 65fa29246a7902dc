"""The compiled kernels that one context has loaded."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_void_p
from functools import partial
from typing import NamedTuple

from pycudaops.core.source import Source
from pycudaops.runtime.compile.cache import Binary
from pycudaops.runtime.compile.compiler import compile_for_card
from pycudaops.runtime.compile.parallel import run_compilers
from pycudaops.runtime.compile.signature import load_signatures
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.cuda.context import Context
from pycudaops.runtime.launch.packing import Compiled


class Function(NamedTuple):
    handle: c_void_p
    compiled: Compiled


class Module:
    """It is never unloaded, since launches may still be queued. The driver reclaims it with its context."""

    def __init__(self, context: Context, binary: Binary, digest: str) -> None:
        self.binary, self.digest, self.signatures = binary, digest, load_signatures(binary.signatures)
        self._context, self._handle = context, context.call(libcuda.load_module, binary.image)
        self._functions: dict[str, Function] = {}

    def function(self, name: str) -> Function:
        if name not in self._functions:
            self._functions[name] = self._context.call(self._load_function, name)
        return self._functions[name]

    def _load_function(self, name: str) -> Function:
        handle, signature = libcuda.get_function(self._handle, name), self.signatures[name]
        max_threads, static_bytes = libcuda.function_limits(handle)
        libcuda.allow_dynamic_shared(handle, self._context.limits.shared_bytes - static_bytes)
        return Function(handle, Compiled(signature, min(max_threads, signature.max_threads), static_bytes))


class Modules:
    """Any number of threads may use it at once. Those that want the same source wait for one compilation."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._loaded: dict[tuple[Source, bool], Module] = {}
        self._compiling: dict[tuple[Source, bool], threading.Lock] = defaultdict(threading.Lock)

    def get(self, sources: Sequence[Source], *, named: bool, check_system_headers: bool = False) -> list[Module]:
        """Return each source's module, compiled on first use and again if one of its own files has changed."""
        if stale := [each for each in dict.fromkeys(sources) if not self._is_loaded(each, named, check_system_headers)]:
            run_compilers([partial(self._load, each, named, check_system_headers) for each in stale])
        return [self._loaded[source, named] for source in sources]

    def _is_loaded(self, source: Source, named: bool, check_system_headers: bool) -> bool:
        module = self._loaded.get((source, named))
        if module is None or module.digest != source.files().digest:
            return False
        return not check_system_headers or module.binary.is_current()

    def _load(self, source: Source, named: bool, check_system_headers: bool) -> None:
        with self._compiling[source, named]:
            if not self._is_loaded(source, named, check_system_headers):
                context, digest = self._context, source.files().digest
                binary = compile_for_card(source, context.architecture, named=named)
                self._loaded[source, named] = Module(context, binary, digest)
