"""Contexts, the compiler and device arrays. No other package imports PyCUDA."""

from pycudaops.runtime import gpuarrays as gpuarrays  # Importing a library's module makes layers accept its arrays.
