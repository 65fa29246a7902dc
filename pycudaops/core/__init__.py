"""Plain Python and NumPy: errors, argument checks, element types, magic numbers, sources and launch plans."""
