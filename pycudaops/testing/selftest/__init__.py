"""`pycudaops selftest`: finds declarations, and has worker processes make the checks."""
