"""What `pycudaops bench` measures."""
