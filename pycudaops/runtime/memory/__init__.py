"""The device memory that we own: results, scratch space, and how other libraries may read them."""
