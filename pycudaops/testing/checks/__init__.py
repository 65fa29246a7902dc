"""The self-test, which compares kernels with their NumPy definitions."""
