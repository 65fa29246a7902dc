"""What a case is checked for: its kernels against NumPy, and its gradient against differences."""
