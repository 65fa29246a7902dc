"""Plain Python and NumPy: errors, element types, magic numbers and launch plans."""
