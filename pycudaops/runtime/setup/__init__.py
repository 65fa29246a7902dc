"""What `pycudaops info` and `pycudaops setup-gpu` do to this machine's installation."""
