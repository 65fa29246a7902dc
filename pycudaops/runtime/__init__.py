"""Contexts, the compiler and device arrays. No other package imports PyCUDA."""

# Importing a library's module makes layers accept its arrays. None of these imports the library itself.
from pycudaops.runtime import exported as exported
from pycudaops.runtime import frameworks as frameworks
from pycudaops.runtime import gpuarrays as gpuarrays
