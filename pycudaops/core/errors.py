"""Failures of the device or the tools. Bad arguments raise ValueError or TypeError instead."""


class Error(Exception):
    """The base of every device, compiler and installation failure."""


class UnavailableError(Error):
    """Something that the GPU path needs is missing. The message says how to get it."""


class CompileError(Error):
    """A kernel did not compile. The message holds the compiler's output."""


class DeviceError(Error):
    """The driver refused a call, or a kernel failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device has too little free memory."""
