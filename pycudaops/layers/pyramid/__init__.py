"""What `Aggregate` and `Backtrack` share: a level's geometry, its mathematics in NumPy, and the shape of blocks."""
