"""The operators: one module for each file of kernels."""
