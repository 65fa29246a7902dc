"""What `Aggregate` and `Backtrack` are made of: the geometry of a level, the NumPy definitions and the plans."""
