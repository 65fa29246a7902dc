"""The self-test, the benchmark and host emulation."""
