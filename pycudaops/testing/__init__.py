"""The self-test, the benchmark and host emulation, and the declarations that they walk."""
