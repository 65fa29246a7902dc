"""From a `Source` to machine code and its kernels' signatures, through the disk cache."""
