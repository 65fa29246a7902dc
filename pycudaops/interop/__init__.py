"""Adapters for other libraries. Each module imports its library, so none is imported until it is asked for."""
