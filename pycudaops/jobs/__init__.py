"""The commands' work on many pairs: reading, computing and writing each, in one process or on a cluster."""
