"""Contexts, the compiler, launches and array libraries. No other package imports PyCUDA."""
