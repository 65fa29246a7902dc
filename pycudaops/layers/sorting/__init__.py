"""The plans for the kernels behind `Argsort`."""
