"""From compiled code to queued kernels: loaded modules, packed arguments and streams."""
